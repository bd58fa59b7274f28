/* SPDX-License-Identifier: MIT */
/* What a graph's bindings are to become, while a job is built for that. */
#ifndef GRAPH_BIND_TXN_H
#define GRAPH_BIND_TXN_H

#include "graph/graph.h"

struct target {
	struct binding *binding;
	struct resolved_operand spot; /* all NULL if it is dead, not bound or dormant */
	struct storage *left; /* by the commit */
	bool changed, dormant;
};

struct proposal {
	struct gmm_graph *graph;
	struct gmm_tensor *tensors;
	struct target *targets;
	struct job *job;
	bool complete;
};

int proposal_hold(struct proposal *p, size_t index);

#endif /* GRAPH_BIND_TXN_H */
