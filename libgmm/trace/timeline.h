/* SPDX-License-Identifier: MIT */
/* A trace's nodes and tensors in time order. storage_ids.c builds this; resident.c reads it. */
#ifndef TRACE_TIMELINE_H
#define TRACE_TIMELINE_H

#include "trace/trace.h"

/* A node in the call tree. The array of these is sorted by node id. */
struct tree_node {
	const struct trace_node *node;
	struct tree_node *parent, *last; /* the last descendant, or itself */
	size_t rank, size; /* its subtree has the @size preorder ranks from @rank */
	size_t ranked; /* how many of those ranks have been assigned */
	const struct tensor_use *start; /* the first use since the node started */
	uint64_t end; /* the number of moments when the node ended */
};

/* A tensor_ref on the timeline. The array of these is in time order. */
struct tensor_use {
	const struct tensor_ref *ref;
	const struct tree_node *tnode;
	struct file_id *file_id;
	struct tensor_use *previous; /* the previous use of @file_id */
	const char *creator; /* the operator that creates a storage here, or NULL */
	uint64_t moment;
	uint32_t storage; /* its index plus one, or 0 if the tensor has no elements */
	bool output;
};

/* Sets each storage's phase, and the moments between which it is resident. */
int trace_estimate_residency(struct gmm_trace *trace, const struct tree_node *tree, size_t nr_nodes,
			     const struct tensor_use *uses, size_t nr_uses);

#endif /* TRACE_TIMELINE_H */
