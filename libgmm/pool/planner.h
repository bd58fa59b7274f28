/* SPDX-License-Identifier: MIT */
/* Assigns offsets in one address range, so that buffers alive at the same time do not overlap. */
#ifndef POOL_PLANNER_H
#define POOL_PLANNER_H

#include "core/span.h"
#include "core/util.h"

struct planned_buffer {
	struct span life; /* the caller sets @start and @end, which differ */
	uint64_t bytes;
	uint64_t offset; /* the result, aligned as the pool's blocks are */
	size_t index; /* for the caller's use */
};

/* Returns whether two buffers may share memory although their lifetimes overlap. */
typedef bool (*may_alias_fn)(void *arg, const struct planned_buffer *a,
			     const struct planned_buffer *b);

#define PLANNER_USED_LAYERS 1
#define PLANNER_GAVE_UP 2

/*
 * Sets the offsets and *@total, and reorders @buffers. @may_alias may be NULL, which is much faster
 * if many are alive at once. Without it, PLANNER_USED_LAYERS means success with some gaps left
 * unsearched. With it, PLANNER_GAVE_UP means that it stopped to avoid quadratic time.
 */
int planner_place(struct planned_buffer *buffers, size_t count, may_alias_fn may_alias, void *arg,
		  uint64_t *total);
/* Like planner_place() without @may_alias, but never takes seconds. Returns 0 or an errno. */
int planner_place_quickly(struct planned_buffer *buffers, size_t count, uint64_t *total);

#endif /* POOL_PLANNER_H */
