/* SPDX-License-Identifier: MIT */
/*
 * Which stretches of an arena are taken at which times. An answer is merged from a few sorted
 * sets, in which stretches that touch are one. At worst they have one for each live buffer.
 */
#ifndef POOL_OCCUPANCY_H
#define POOL_OCCUPANCY_H

#include "core/util.h"
#include "core/vec.h"

struct interval {
	uint64_t start, end;
};

typedef VEC(struct interval) interval_set;

struct occupancy {
	size_t times;
	interval_set *starting, *lasting;
	interval_set spare;
	uint64_t steps; /* the stretches that all answers were merged from */
};

/* Times are below @times. taken_destroy() follows, also on failure. */
int occupancy_init(struct occupancy *occupancy, size_t times);
void occupancy_destroy(struct occupancy *occupancy);

int occupancy_add(struct occupancy *occupancy, struct interval life, struct interval memory);
/* Gives, in rising order, all that is taken at some time of @life. */
int occupancy_during(struct occupancy *occupancy, struct interval life, interval_set *out);

#endif /* POOL_OCCUPANCY_H */
