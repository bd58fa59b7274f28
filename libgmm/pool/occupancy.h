/* SPDX-License-Identifier: MIT */
/*
 * Which stretches of an arena are taken at which times. An answer is merged from a few sorted
 * sets, in which stretches that touch are one. At worst they have one for each live buffer.
 */
#ifndef POOL_OCCUPANCY_H
#define POOL_OCCUPANCY_H

#include "core/util.h"
#include "core/vec.h"

struct stretch {
	uint64_t start, end;
};

typedef VEC(struct stretch) stretches;

struct taken {
	size_t times;
	stretches *starting, *lasting;
	stretches spare;
	uint64_t steps; /* the stretches that all answers were merged from */
};

/* Times are below @times. taken_destroy() follows, also on failure. */
int taken_init(struct taken *taken, size_t times);
void taken_destroy(struct taken *taken);

int taken_add(struct taken *taken, struct stretch life, struct stretch memory);
/* Gives, in rising order, all that is taken at some time of @life. */
int taken_during(struct taken *taken, struct stretch life, stretches *out);

#endif /* POOL_OCCUPANCY_H */
