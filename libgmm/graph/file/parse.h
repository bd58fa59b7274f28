/* SPDX-License-Identifier: MIT */
/*
 * The one parser of graph files. It needs no context, and makes every check that needs no device.
 * load.c builds graphs from its result, and describe.c exposes that result.
 */
#ifndef GRAPH_FILE_PARSE_H
#define GRAPH_FILE_PARSE_H

#include "checkpoint/checkpoint.h"
#include "graph/file/format.h"

enum graph_file_kind {
	GRAPH_FILE_CAPTURED,
	GRAPH_FILE_IMPORTED,
};

struct parsed_kernel {
	size_t index, nr_params;
	const char *name;
	const struct entry *image; /* or NULL */
	struct foreign_function function; /* for imported graphs; it has no handles */
	struct gmm_kernel signature; /* for captured graphs; it has no context and no code */
};

struct parsed_storage {
	struct span span;
	const char *label; /* or NULL */
	bool scratch;
};

struct arena_range {
	uint64_t address, size;
};

struct parsed_arena {
	uint64_t base, capacity; /* 0 if there is none */
	uint64_t bytes, saved_bytes, zeroed_bytes; /* of its storages; the rest is weights */
	struct parsed_storage *storages;
	size_t nr_storages;
	struct span *storage_tree;
	VEC(struct arena_range) contents, zeroes;
};

/* Until a load allocates them, slots in host memory have placeholder addresses from here on. */
#define HOST_SLOTS_BASE ((uint64_t)1 << 63)

struct parsed_graph {
	size_t index; /* in the file */
	const char *name;
	/* It has no context. It has the bindings, and the nodes of a captured graph. */
	struct gmm_graph *graph;

	/* For an imported graph. */
	struct foreign foreign; /* a node's @function is an index into graph_file.kernels */
	struct span *slots, *slot_tree; /* one for each binding; the tree has no empty ones */
	bool opaque;
};

struct graph_file {
	struct gmm_checkpoint *checkpoint;
	enum graph_file_kind kind;
	json_t *manifest, *names; /* the first owns the second, and all strings here */
	const char *arch, *model;
	VEC(struct parsed_kernel *) kernels;
	VEC(struct parsed_graph) graphs;

	/* For imported graphs. */
	int processors, driver, has_test;
	struct parsed_arena arena;
};

/* Parses the manifest of @file->checkpoint. The rest of @file must be zeroed. */
int graph_parse_manifest(struct graph_file *file);
/* Parses the graph called @name, or all graphs if that is NULL. */
int graph_parse_graphs(struct graph_file *file, const char *name);
/* Frees all that has been parsed, also after a failure, and closes the checkpoint. */
void graph_file_release(struct graph_file *file);

struct blob_data {
	char *bytes;
	size_t size;
};

/* Returns -EBADMSG if the blob is missing or empty. */
int graph_file_find_blob(const struct graph_file *file, const char *name, const struct entry **out);
/* Reads a blob and verifies its checksum. The caller frees the bytes, also on failure. */
int graph_file_read_entry(const struct entry *entry, struct blob_data *out);
/* Like graph_file_read_entry(), by name. */
int graph_file_read_blob(const struct graph_file *file, const char *name, struct blob_data *out);

static inline struct parsed_kernel *parsed_kernel_of(const struct op *op)
{
	return container_of(op->kernel, struct parsed_kernel, signature);
}

/* Returns the index of the binding whose slot contains @addr, or -1. */
static inline ssize_t parsed_slot_at(const struct parsed_graph *parsed, uint64_t addr)
{
	const struct span *slot = span_find(parsed->slot_tree, NULL, addr, addr + 1);

	return slot ? slot - parsed->slots : -1;
}

/* Whether a binding's slot is in the arena. */
static inline bool parsed_slot_in_arena(const struct parsed_graph *parsed, size_t binding)
{
	return parsed->slots && parsed->slots[binding].start < HOST_SLOTS_BASE;
}

/* Appends the elements of one VEC to another. */
#define vec_append(to, from)                                           \
	({                                                             \
		int err_ = 0;                                          \
                                                                       \
		for (size_t i_ = 0; i_ < (from)->count && !err_; i_++) \
			err_ = vec_push(to, (from)->at[i_]);           \
		err_;                                                  \
	})

#endif /* GRAPH_FILE_PARSE_H */
