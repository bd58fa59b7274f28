/* SPDX-License-Identifier: MIT */
/*
 * A graph is operations whose operands count from bindings. While every binding
 * is alive it keeps a job, ready to submit. Each binding observes its storage,
 * and a death drops that job: so a launch that finds one has nothing to scan,
 * and a freed storage is held by nothing but the launches in flight.
 */
#ifndef GRAPH_GRAPH_H
#define GRAPH_GRAPH_H

#include "storage/job.h"

struct binding {
	struct gmm_graph *graph;
	char *name;
	uint64_t extent;
	bool written;
	bool scratch; /* the graph brings its storage, in this place: */
	enum gmm_place place;
	gmm_id own; /* that storage, unless an operation has a lease on it */
	char *addr; /* where it is, or was last; under gmm_graph.lock */

	/* Under gmm.observer_lock. The observer is attached while it is bound and alive. */
	struct observer observer;
	char *epitaph; /* the storage's story, which its slot will forget */
};

struct gmm_graph {
	struct gmm *gmm;
	struct dependant dependant;
	struct list ops;
	size_t count;
	struct binding *bindings;
	struct binding **by_name;

	pthread_mutex_t lock;
	struct gmm_tensor *tensors; /* one for each binding; under @lock */
	struct job *job; /* under gmm.observer_lock */
};

/* Makes a graph with no operations, whose bindings have these names and layouts but no ids. */
int graph_create(struct gmm *gmm, const struct gmm_list *bindings, struct gmm_graph **out);
/* Takes @op over, even on failure. */
int graph_add(struct gmm_graph *graph, struct op *op);
int graph_check(const struct gmm_graph *graph);

struct binding *graph_find(const struct gmm_graph *graph, const char *name);

/* Under the graph's lock: builds its job again, or reports the bindings that prevent it. */
int graph_rebuild(struct gmm_graph *graph, struct job **out);
int graph_report(struct gmm_graph *graph);

#endif /* GRAPH_GRAPH_H */
