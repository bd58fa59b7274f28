/* SPDX-License-Identifier: MIT */
/*
 * An area has one storage in each place, to which its graphs bind their scratch. To grow, it frees
 * that storage, so its graphs drop their jobs and bind the new one.
 */
#ifndef GRAPH_SCRATCH_AREA_H
#define GRAPH_SCRATCH_AREA_H

#include "pool/arena.h"

struct gmm_scratch_area {
	struct gmm *gmm;
	struct context_child child; /* the caller's reference, if it has one */
	atomic_uint refs;

	struct launch_order order; /* its lock also protects @places */
	struct {
		gmm_id id;
		uint64_t bytes, expected;
	} places[2];
};

/* Takes a reference to @area, or creates an area if that is NULL. */
int scratch_area_get(struct gmm *gmm, struct gmm_scratch_area *area, struct gmm_scratch_area **out);
void scratch_area_put(struct gmm_scratch_area *area);

/* Announces a graph's need, so that the area grows once for graphs that are loaded together. */
void scratch_area_expect(struct gmm_scratch_area *area, enum gmm_place place, uint64_t bytes);
/* Sets *@id to a live storage of at least @bytes. Caller holds the area's lock. */
int scratch_area_alloc(struct gmm_scratch_area *area, enum gmm_place place, uint64_t bytes,
		       gmm_id *id);

#endif /* GRAPH_SCRATCH_AREA_H */
