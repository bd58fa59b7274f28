/* SPDX-License-Identifier: MIT */
/*
 * Records which address intervals are occupied at which times. A query merges a few sorted sets, in
 * which adjacent intervals are coalesced. At worst a set has one interval per live buffer.
 */
#ifndef POOL_OCCUPANCY_H
#define POOL_OCCUPANCY_H

#include "core/util.h"
#include "core/vec.h"

struct interval {
	uint64_t start, end; /* @start is first, for by_first_u64() */
};

typedef VEC(struct interval) interval_set;

struct occupancy {
	size_t times;
	interval_set *starting, *lasting;
	interval_set spare;
	uint64_t steps; /* the number of intervals that all queries have merged */
};

/* Times are below @times. Call occupancy_destroy() afterwards, also on failure. */
int occupancy_init(struct occupancy *occupancy, size_t times);
void occupancy_destroy(struct occupancy *occupancy);

int occupancy_add(struct occupancy *occupancy, struct interval life, struct interval memory);
/* Sets @out to the sorted intervals that are occupied at some time in @life. */
int occupancy_during(struct occupancy *occupancy, struct interval life, interval_set *out);

#endif /* POOL_OCCUPANCY_H */
