/* SPDX-License-Identifier: GPL-2.0 */
#ifndef IMPORT_KERNELS_H
#define IMPORT_KERNELS_H

#include <stdint.h>

#define WIDTH 64

/* 512 characters, as many of PyTorch's kernels have. */
#define TWICE_(name) name##name
#define TWICE(name) TWICE_(name)
#define LONG_NAME TWICE(TWICE(TWICE(TWICE(TWICE(import_long_name)))))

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
