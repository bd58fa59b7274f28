/* SPDX-License-Identifier: GPL-2.0 */
#ifndef IMPORT_KERNELS_H
#define IMPORT_KERNELS_H

#include <stdint.h>

#define WIDTH 64

/* Hides a pointer in a struct, behind padding. */
struct weights {
	uint8_t shift;
	const uint32_t *each;
};

/* The arguments of import_finish(), as one buffer. */
struct finish_args {
	uint32_t *y;
	const uint32_t *work;
	const uint32_t *const *table;
	const uint32_t *steps;
};

#endif /* IMPORT_KERNELS_H */
