/* SPDX-License-Identifier: GPL-2.0 */
#ifndef TEST_KERNELS_H
#define TEST_KERNELS_H

#include <stdint.h>

struct axpy_args {
	uint32_t *y;
	uint32_t a;
	const uint32_t *x;
};

#endif /* TEST_KERNELS_H */
