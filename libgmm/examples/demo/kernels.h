/* SPDX-License-Identifier: MIT */
#ifndef DEMO_KERNELS_H
#define DEMO_KERNELS_H

#include <stdint.h>

struct leaky_relu_args {
	uint16_t *x; /* bf16 */
	float slope;
};

#endif /* DEMO_KERNELS_H */
