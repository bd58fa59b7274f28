/* SPDX-License-Identifier: MIT */
#ifndef GRAPH_SCRATCH_PLAN_H
#define GRAPH_SCRATCH_PLAN_H

#include "stream/capture.h"

struct scratch_plan {
	uint64_t *offsets; /* of each scratch buffer within its place; the caller frees it */
	bool used[2];
	uint64_t bytes[2];
	uint64_t peak;
};

/* Assigns offsets to the scratch of a capture that has ended. @plan must be zeroed. */
int scratch_plan(const struct capture *capture, struct scratch_plan *plan);

#endif /* GRAPH_SCRATCH_PLAN_H */
