/* SPDX-License-Identifier: MIT */
/* A trace's nodes and mentions in the order of time, which repair.c builds and resident.c reads. */
#ifndef TRACE_TIMELINE_H
#define TRACE_TIMELINE_H

#include "trace/trace.h"

/* A node in the tree. Branches are in the order of their ids. */
struct branch {
	const struct trace_node *node;
	struct branch *parent, *last; /* the last descendant, or itself */
	size_t rank, size; /* it and its descendants have the ranks from @rank, @size of them */
	size_t ranked; /* how many of those are given out */
	const struct sight *start; /* the first one since it started */
	uint64_t end; /* how many moments there were when it ended */
};

/* A mention in time. Sights are in the order in which they happened. */
struct sight {
	const struct mention *mention;
	const struct branch *branch;
	struct slot *slot;
	struct sight *previous; /* of the slot */
	const char *maker; /* if a storage is born here */
	uint64_t moment;
	uint32_t storage; /* its index plus one, or 0 if the mention has no elements */
	bool output;
};

/* Sets each storage's phase, and the moments between which it is resident. */
int trace_estimate_residency(struct gmm_trace *trace, const struct branch *branches,
			     size_t branch_count, const struct sight *sights, size_t sight_count);

#endif /* TRACE_TIMELINE_H */
