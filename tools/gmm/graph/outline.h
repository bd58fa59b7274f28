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
	uint64_t address; /* of its slot in an arena, or 0 */
	uint32_t role;
};

struct operand {
	const struct binding *binding;
	const struct gmm_tensor *layout;
	uint64_t offset;
	bool written;
};

/* An address in a node of an imported graph. */
struct pointer {
	const char *use; /* "reads", "writes", or "has" for a word of a kernel's arguments */
	const struct binding
		*binding; /* or NULL, and then the offset counts from the arena's base */
	uint64_t offset;
};

struct node {
	const char *op, *args;
	const struct kernel *kernel; /* or NULL */
	uint64_t count;
	json_t *after; /* the indices of earlier nodes */
	struct operand *operands;
	size_t nr_operands;

	/* In an imported graph, instead of the count and the operands: */
	char *own_args; /* @args, if they are to be freed */
	json_t *programmatic; /* those of @after that it need not wait out */
	json_int_t grid[3], block[3], shared; /* of a kernel */
	json_int_t bytes; /* of a copy or a memset */
	struct pointer *pointers;
	size_t nr_pointers;
};

struct graph {
	const char *name;
	json_t *json; /* owns the strings */
	char *args; /* of an imported one: those of all its nodes, in hex */
	struct gmm_tensor *layouts;
	struct binding *bindings;
	struct node *nodes;
	size_t nr_layouts, nr_bindings, nr_nodes, nr_edges;
	uint64_t scratch_bytes, scratch_peak;
};

struct arena {
	json_int_t base, capacity; /* 0 if there is none */
	size_t nr_storages;
	json_int_t bytes, saved, zeroed; /* what is neither of the last two is weights */
};

struct outline {
	json_t *manifest; /* owns the strings */
	const char *arch, *model;
	struct kernel *kernels;
	struct graph *graphs;
	size_t nr_kernels, nr_graphs;

	bool imported; /* the rest is only for such graphs */
	int processors, driver, has_test;
	struct arena arena;
};

/* Reads all graphs, or @only that one. Returns the exit status; free the outline either way. */
int outline_read(const char *path, const char *only, struct outline *outline);
void outline_free(struct outline *outline);

static inline bool is_imported(const struct node *node)
{
	return node->programmatic;
}

/* outline_imported.c */
bool is_programmatic(const struct node *node, json_int_t from);

/* graph_dot.c */
void print_dot(const struct outline *outline);

/* graph_json.c; NULL if memory runs out. */
json_t *outline_json(const struct outline *outline);

#endif /* GMM_OUTLINE_H */
