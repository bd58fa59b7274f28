/* SPDX-License-Identifier: MIT */
/* A bind transaction: the graph's new bindings, while a job is being built for them. */
#ifndef GRAPH_BIND_TXN_H
#define GRAPH_BIND_TXN_H

#include "graph/graph.h"

struct pending_binding {
	struct binding *binding;
	struct resolved_operand held; /* all NULL if it is dead, unbound or dormant */
	struct storage *replaced; /* what it was bound to before the commit */
	bool changed, dormant;
};

struct bind_txn {
	struct gmm_graph *graph;
	struct gmm_tensor *tensors;
	struct pending_binding *pending;
	struct job *job;
	bool complete; /* every binding that a launch needs is alive */
};

/* Makes the job hold the storage of one binding. */
int bind_txn_hold(struct bind_txn *txn, size_t index);

#endif /* GRAPH_BIND_TXN_H */
