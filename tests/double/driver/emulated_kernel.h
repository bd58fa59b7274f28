/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A twin is a kernel's GPU entry point, compiled for the host by way of shim.h. It is written
 * with GMM_KERNEL(), or with PLAIN_KERNEL() from ../plain.h.
 */
#ifndef EMULATED_KERNEL_H
#define EMULATED_KERNEL_H

#include <stddef.h>
#include <stdint.h>

struct twin_dim {
	unsigned int x, y, z;
};

/* Where an argument lies among a kernel's, as its image says. */
struct param {
	size_t offset;
	size_t size;
};

/* The section "twins" holds a pointer to each. */
struct twin {
	const char *name;
	size_t param_count;
	const size_t *sizes;
	void (*run)(struct twin_dim grid, struct twin_dim block, const void *args,
		    const struct param *params);
};

#endif /* EMULATED_KERNEL_H */
