/* SPDX-License-Identifier: MIT */
/*
 * An imported graph has a foreign graph instead of operations. After its named bindings come
 * hidden ones, which are observed and reported like any other: the slot of each named binding,
 * and then all other memory that a node points at.
 *
 * In the capturing process gmm launches a clone of the CUgraph, which keeps whatever only the
 * driver knows. Only a graph from a file is built from gmm's description.
 */
#ifndef GRAPH_IMPORT_IMPORT_H
#define GRAPH_IMPORT_IMPORT_H

#include "device/foreign.h"
#include "graph/graph.h"
#include "tensor/tensor.h"

/* An operand of a copy or a memset that is entirely in one slot. */
struct typed_operand {
	size_t node, operand, binding;
};

/* A pointer into the arena that is in no slot. */
struct unbound_pointer {
	uint64_t addr;
	size_t node;
};

/* The storages that loading a file has allocated, which the file's graphs share. */
struct loaded_storages {
	struct gmm *gmm;
	atomic_uint refs;
	id_vec ids;
};

struct import {
	struct foreign foreign;
	bool all_opaque;
	struct loaded_storages *storages; /* NULL unless it was loaded from a file */

	/* Set by import_scan_pointers(). */
	struct gmm_arena *arena; /* its file's, or the first that it points into, or NULL */
	VEC(struct typed_operand) typed_operands; /* sorted by node */
	VEC(struct unbound_pointer) unbound_pointers;
	VEC(uint64_t) pointers; /* all that are in no slot, in order */
	id_vec adoptions; /* of other code's allocations that it points at */
	struct saved_error save_blocker; /* the first reason why it cannot be saved */
};

/* A named binding's slot, and how the nodes use it. */
struct captured_range {
	uint64_t start, end;
	uint64_t storage_start, storage_end;
	enum gmm_place place;
	bool opaque, read, written, has_memset;
	bool filled; /* one node writes all of it */
};

/* Memory outside the slots that a node points at. */
struct referenced_memory {
	struct span span;
	gmm_id id;
	uint64_t bytes;
	size_t node;
	bool readonly;
};

struct pointer_scan {
	struct gmm *gmm;
	struct import *import;
	const struct gmm_list *list;
	const struct gmm_import_opts *opts;

	/* The results. */
	struct captured_range *slots; /* one for each tensor of @list */
	VEC(struct referenced_memory *) referenced;

	/* Private to the scan. */
	struct captured_range **sorted; /* the slots that are not empty, by address */
	size_t nr_sorted;
	struct span *referenced_tree;
	VEC(uint64_t) words; /* that may be pointers */
	const struct gmm_operator **operator_of; /* by node; NULL without @opts->operators */
};

/* Finds what the nodes point at. The caller calls import_scan_release(), also on failure. */
int import_scan_pointers(struct pointer_scan *scan);
void import_scan_release(struct pointer_scan *scan);

/*
 * Makes a graph whose named bindings are unbound. Takes ownership of @import. The caller destroys
 * *@out, also on failure.
 */
int import_make_graph(struct gmm *gmm, struct import *import, const struct gmm_list *slots,
		      const struct gmm_import_opts *opts, struct gmm_graph **out);
void import_destroy(struct gmm *gmm, struct import *import);
void import_put_storages(struct loaded_storages *storages);
/* Frees each storage, and then the array. */
void import_free_ids(struct gmm *gmm, id_vec *ids);

/* Checks the caller's @operators, which may be NULL. */
int import_check_operators(const struct gmm_operators *operators);

/*
 * Sets *@out to an array that has, for each node, the operator whose memory bounds its pointers, or
 * NULL. Each node's @original must be set. The caller frees the array.
 */
int import_assign_operators(const struct gmm_operators *operators, const struct foreign *foreign,
			    const struct gmm_operator ***out);

/* Whether a kernel of @call may use this address. */
bool import_operator_may_access(const struct gmm_operators *operators,
				const struct gmm_operator *call, uint64_t addr);

/* Implements graph_ops.hold. */
int import_hold_slots(struct bind_txn *txn);
/* Implements graph_ops.add_commands. */
int import_add_commands(struct bind_txn *txn);

static inline uint64_t slot_address(const struct gmm_graph *graph, size_t named)
{
	return (uintptr_t)graph->bindings[slot_index(graph, named)].addr;
}

/* Whether there may be other data between the slot's elements. */
static inline bool slot_has_gaps(const struct gmm_graph *graph, size_t named)
{
	const struct gmm_tensor *slot = &graph->tensors[slot_index(graph, named)];
	uint64_t bytes = gmm_tensor_count(slot) * gmm_dtype_bits(slot->dtype) / 8;

	return !tensor_is_dense(slot) && bytes < graph->bindings[named].extent;
}

/* Returns a whole slot, gaps included. Slots never change, so this needs no lock. */
static inline struct gmm_tensor slot_bytes(const struct gmm_graph *graph, size_t named)
{
	const struct gmm_tensor *slot = &graph->tensors[slot_index(graph, named)];

	return bytes_at(slot->id, slot->offset, graph->bindings[named].extent);
}

#endif /* GRAPH_IMPORT_IMPORT_H */
