/* SPDX-License-Identifier: MIT */
/* The arguments of the kernels that libgmm carries. */
#ifndef DEVICE_CUDA_KERNELS_H
#define DEVICE_CUDA_KERNELS_H

#include <stdint.h>

struct cast_args {
	uint16_t *dst;
	const void *src;
	uint32_t from;
};

struct fill_args {
	void *dst;
	uint64_t element;
	uint32_t width;
};

#endif /* DEVICE_CUDA_KERNELS_H */
