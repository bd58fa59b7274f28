/* SPDX-License-Identifier: GPL-2.0 */
#ifndef CONFORMANCE_KERNELS_H
#define CONFORMANCE_KERNELS_H

#include <stdint.h>

/* Lets @ns pass, then stores @value at @to unless that is NULL. */
struct store_args {
	uint8_t *to;
	uint64_t ns;
	uint8_t value;
};

#endif /* CONFORMANCE_KERNELS_H */
