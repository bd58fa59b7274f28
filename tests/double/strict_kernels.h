/* SPDX-License-Identifier: GPL-2.0 */
#ifndef STRICT_KERNELS_H
#define STRICT_KERNELS_H

#include <stdint.h>

struct add_args {
	uint32_t *x;
	uint32_t by;
};

/* Past 4 KiB, a cubin describes parameters in another way. */
struct large_args {
	uint8_t *out;
	uint8_t bytes[5000];
};

struct view {
	uint32_t skip;
	const uint8_t *bytes;
};

#endif /* STRICT_KERNELS_H */
