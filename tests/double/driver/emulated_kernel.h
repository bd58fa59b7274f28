/* SPDX-License-Identifier: GPL-2.0 */
/*
 * An emulated kernel is a kernel's GPU entry point, compiled for the host through shim.h. It is
 * written with GMM_KERNEL(), or with PLAIN_KERNEL() from ../plain.h.
 */
#ifndef EMULATED_KERNEL_H
#define EMULATED_KERNEL_H

#include <stddef.h>
#include <stdint.h>

struct launch_dim {
	unsigned int x, y, z;
};

/* A parameter's place in the argument buffer, as the kernel's image describes it. */
struct param {
	size_t offset;
	size_t size;
};

/* The section "emulated_kernels" holds a pointer to each. */
struct emulated_kernel {
	const char *name;
	size_t param_count;
	const size_t *sizes;
	void (*run)(struct launch_dim grid, struct launch_dim block, const void *args,
		    const struct param *params);
};

#endif /* EMULATED_KERNEL_H */
