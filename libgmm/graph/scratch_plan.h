/* SPDX-License-Identifier: MIT */
#ifndef GRAPH_SCRATCH_PLAN_H
#define GRAPH_SCRATCH_PLAN_H

#include "stream/capture.h"

struct scratch_plan {
	uint64_t *offsets; /* for each of the capture's scratch, within its place; to be freed */
	bool used[2];
	uint64_t bytes[2];
	uint64_t peak;
};

/* The capture has ended. @plan starts as all zeroes. */
int scratch_plan(const struct capture *capture, struct scratch_plan *plan);

#endif /* GRAPH_SCRATCH_PLAN_H */
