/* SPDX-License-Identifier: GPL-2.0 */
/* A twin is a kernel's GPU entry point, compiled for the host by way of shim.h. */
#ifndef TWIN_H
#define TWIN_H

#include <stddef.h>
#include <stdint.h>

struct twin_dim {
	unsigned int x, y, z;
};

/* The section "twins" holds a pointer to each. */
struct twin {
	const char *name;
	size_t args_size;
	void (*run)(struct twin_dim grid, struct twin_dim block, uint64_t count, const void *args);
};

#endif /* TWIN_H */
