/* SPDX-License-Identifier: MIT */
/* Packs buffers into one stretch of memory, so that those alive at the same time do not overlap. */
#ifndef POOL_PLANNER_H
#define POOL_PLANNER_H

#include "core/span.h"
#include "core/util.h"

struct planned_buffer {
	struct span life; /* the caller sets @start and @end, which differ */
	uint64_t bytes;
	uint64_t offset; /* the result, aligned as the pool's blocks are */
	size_t index; /* the caller's */
};

/* Whether two parcels may share memory although their lives overlap. */
typedef bool (*may_alias_fn)(void *arg, const struct planned_buffer *a,
			     const struct planned_buffer *b);

#define PLANNER_USED_LAYERS 1
#define PLANNER_GAVE_UP 2

/*
 * Reorders @parcels. @apart may be NULL, which is much faster if many are alive at once. Only
 * then may it return PLANNER_USED_LAYERS: it has succeeded, but has left gaps unsearched.
 * With @apart it may return PLANNER_GAVE_UP: it has given up, rather than take quadratic time.
 */
int planner_place(struct planned_buffer *buffers, size_t count, may_alias_fn may_alias, void *arg,
		  uint64_t *total);
/* As pack() without @apart, for a caller that cannot spare seconds to search. 0 or an errno. */
int planner_place_quickly(struct planned_buffer *buffers, size_t count, uint64_t *total);

#endif /* POOL_PLANNER_H */
