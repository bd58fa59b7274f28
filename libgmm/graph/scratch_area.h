/* SPDX-License-Identifier: MIT */
/*
 * An area has a storage in each place, which is its graphs' binding of scratch. To
 * grow, it frees that: so its graphs drop their jobs, and bind the next one.
 */
#ifndef GRAPH_SCRATCH_AREA_H
#define GRAPH_SCRATCH_AREA_H

#include "pool/arena.h"

struct gmm_scratch_area {
	struct gmm *gmm;
	struct context_child child; /* the caller's reference, if it has one */
	atomic_uint refs;

	struct launch_order turn; /* whose lock guards the rest too */
	struct {
		gmm_id id;
		uint64_t bytes, expected;
	} places[2];
};

/* A reference to @area, or to a new one if that is NULL. */
int area_get(struct gmm *gmm, struct gmm_scratch_area *area, struct gmm_scratch_area **out);
void area_put(struct gmm_scratch_area *area);

/* So that it grows once for many graphs that are loaded together. */
void area_expect(struct gmm_scratch_area *area, enum gmm_place place, uint64_t bytes);
/* Under its lock. A live storage of at least @bytes. */
int area_provide(struct gmm_scratch_area *area, enum gmm_place place, uint64_t bytes, gmm_id *id);

#endif /* GRAPH_SCRATCH_AREA_H */
