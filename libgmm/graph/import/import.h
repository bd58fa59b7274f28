/* SPDX-License-Identifier: MIT */
/*
 * An imported graph has no operations, but a foreign graph. Behind its named
 * bindings come hidden ones, which are observed and reported like any other: first
 * the slot of each named one, and then all other memory that a node points at.
 */
#ifndef GRAPH_IMPORT_IMPORT_H
#define GRAPH_IMPORT_IMPORT_H

#include "device/foreign.h"
#include "graph/bind_txn.h"
#include "pool/arena.h"
#include "tensor/tensor.h"

/* An operand that lies wholly in a slot. */
struct typed_site {
	size_t node, operand, binding;
};

/* A pointer into the arena that lies in no slot. */
struct stray {
	uint64_t addr;
	size_t node;
};

/* The storage that a load has made, which its graphs share. */
struct estate {
	struct gmm *gmm;
	atomic_uint refs;
	id_vec ids;
};

void estate_put(struct estate *estate);
/* Frees each storage, and then the array. */
void ids_free(struct gmm *gmm, id_vec *ids);

struct import {
	struct foreign foreign;
	bool all_opaque;
	struct estate *estate; /* if it came out of a file */

	/* What the survey has found. */
	struct gmm_arena *arena; /* its file's, or the first that it points into, or NULL */
	VEC(struct typed_site) sites; /* by node */
	VEC(struct stray) strays;
	id_vec adoptions; /* that it has made, of other code's allocations */
	struct saved_error obstacle; /* the first reason why it cannot be saved */
};

/* What is known of one named binding's slot. */
struct slot {
	uint64_t start, end;
	uint64_t storage_start, storage_end;
	enum gmm_place place;
	bool opaque, read, written, has_memset;
	bool filled; /* one node writes all of it */
};

/* Memory in no slot that a node points at. */
struct reached {
	struct span span;
	gmm_id id;
	uint64_t bytes;
	size_t node;
	bool readonly;
};

struct survey {
	struct gmm *gmm;
	struct import *import;
	const struct gmm_list *list;
	const struct gmm_import_opts *opts;

	struct slot *slots; /* one for each of @list */
	VEC(struct reached *) reached;
};

/* survey.c. Release it after a failure too. */
int survey_make(struct survey *survey);
void survey_release(struct survey *survey);

/* import.c. The first takes @import over, and leaves the named bindings unbound. */
int import_make(struct gmm *gmm, struct import *import, const struct gmm_list *slots,
		const struct gmm_import_opts *opts, struct gmm_graph **out);
void import_destroy(struct gmm *gmm, struct import *import);

/* slots.c: parts of building a job, once the named bindings are held. */
int import_hold_slots(struct proposal *p);
int import_add_commands(struct proposal *p);

static inline size_t slot_index(const struct gmm_graph *graph, size_t named)
{
	return graph->nr_visible + named;
}

static inline uint64_t slot_address(const struct gmm_graph *graph, size_t named)
{
	return (uintptr_t)graph->bindings[slot_index(graph, named)].addr;
}

/* Whether other data may lie between its elements. */
static inline bool has_gaps(const struct gmm_graph *graph, size_t named)
{
	const struct gmm_tensor *slot = &graph->tensors[slot_index(graph, named)];

	return !tensor_is_dense(slot) && gmm_tensor_count(slot) * gmm_dtype_bits(slot->dtype) / 8 <
						 graph->bindings[named].extent;
}

/* All of a slot, gaps included. Slots never change, so this needs no lock. */
static inline struct gmm_tensor slot_bytes(const struct gmm_graph *graph, size_t named)
{
	const struct gmm_tensor *slot = &graph->tensors[slot_index(graph, named)];

	return bytes_at(slot->id, slot->offset, graph->bindings[named].extent);
}

#endif /* GRAPH_IMPORT_IMPORT_H */
