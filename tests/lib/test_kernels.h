/* SPDX-License-Identifier: GPL-2.0 */
#ifndef TEST_KERNELS_H
#define TEST_KERNELS_H

#include <stdint.h>

struct axpy_args {
	uint32_t *y;
	uint32_t a;
	const uint32_t *x;
};

/* Sets *@wrong unless every word of @x is @value. */
struct expect_args {
	const uint32_t *x;
	uint32_t *wrong;
	uint32_t value;
};

struct linger_args {
	unsigned int ms;
};

#endif /* TEST_KERNELS_H */
