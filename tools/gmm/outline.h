/* SPDX-License-Identifier: MIT */
/*
 * An *outline* is what a graph file says, read without a device and without its
 * images. Every index in the file has been checked and made a pointer, and every
 * operand lies inside its binding. Whether the operations are valid is left to the
 * library's loader. Names are UTF-8 that may hold control characters.
 */
#ifndef GMM_OUTLINE_H
#define GMM_OUTLINE_H

#include "cli.h"

struct kernel {
	const char *name;
	json_t *params;
	bool host_call, has_image;
};

struct binding {
	const char *name, *place;
	const struct gmm_tensor *layout;
	uint32_t role;
};

struct operand {
	const struct binding *binding;
	const struct gmm_tensor *layout;
	uint64_t offset;
	bool written;
};

struct node {
	const char *op, *args;
	const struct kernel *kernel; /* or NULL */
	uint64_t count;
	json_t *after; /* the indices of earlier nodes */
	struct operand *operands;
	size_t nr_operands;
};

struct graph {
	const char *name;
	json_t *json; /* owns the strings */
	struct gmm_tensor *layouts;
	struct binding *bindings;
	struct node *nodes;
	size_t nr_layouts, nr_bindings, nr_nodes, nr_edges;
	uint64_t scratch_bytes, scratch_peak;
};

struct outline {
	json_t *manifest; /* owns the strings */
	const char *arch, *model;
	struct kernel *kernels;
	struct graph *graphs;
	size_t nr_kernels, nr_graphs;
};

/* Reads all graphs, or @only that one. Returns the exit status; free the outline either way. */
int outline_read(const char *path, const char *only, struct outline *outline);
void outline_free(struct outline *outline);

/* graph_dot.c */
void print_dot(const struct outline *outline);

#endif /* GMM_OUTLINE_H */
