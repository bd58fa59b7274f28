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

/* What a storage's slot will forget. Any of the strings may be missing. */
struct epitaph {
	enum fate fate;
	struct notes notes;
	char *story;
};

struct binding {
	struct gmm_graph *graph;
	char *name;
	uint64_t extent;
	enum gmm_role role;
	enum gmm_place place;
	bool written, read_first;

	/* Under gmm_graph.lock. */
	char *addr; /* where it is, or was last */
	bool launched; /* since it was bound, and then its storage had this version: */
	uint64_t version;
	/* If it is a result of the cast cache, and so among the graph's @results. */
	gmm_id source;
	uint64_t source_version;
	struct list link;

	/* Under gmm.observer_lock. The observer is attached while it is bound and alive. */
	struct observer observer;
	struct epitaph epitaph;
};

struct gmm_graph {
	struct gmm *gmm;
	struct dependant dependant;
	VEC(struct op *) ops;
	size_t count;
	struct binding *bindings;
	struct binding **by_name;
	VEC(struct binding *) written; /* in the order of its job's */
	struct gmm_scratch_area *area; /* NULL if it has no scratch */
	uint64_t scratch_peak;

	pthread_mutex_t lock; /* guards the rest, but for @job */
	struct gmm_tensor *tensors; /* one for each binding */
	struct replay replay;
	struct list results;
	uint64_t launches;
	struct fence last_launch; /* unless its area has that */
	struct job *job; /* under gmm.observer_lock */
};

/*
 * A graph is made in these steps: all of its bindings, in order; graph_index();
 * its operations; graph_finish(). After a failure it can only be destroyed.
 */
int graph_create(struct gmm *gmm, size_t nr_bindings, struct gmm_graph **out);
/* Takes the layout of @tensor, and not its id. */
int graph_add_binding(struct gmm_graph *graph, const char *name, const struct gmm_tensor *tensor,
		      uint32_t role, enum gmm_place place);
int graph_index(struct gmm_graph *graph);
/* Takes @op over, even on failure. */
int graph_add(struct gmm_graph *graph, struct op *op);
/* @area is NULL for one of its own. */
int graph_finish(struct gmm_graph *graph, struct gmm_scratch_area *area);

/* Whoever calls this destroys the graph, and gmm_close() does not. */
static inline void graph_own(struct gmm_graph *graph)
{
	context_remove(graph->gmm, &graph->dependant);
}

int graph_check(const struct gmm_graph *graph);
struct binding *graph_find(const struct gmm_graph *graph, const char *name);

/* The graph's lock, and its area's. */
void graph_lock(struct gmm_graph *graph);
void graph_unlock(struct gmm_graph *graph);

/* Under those. The first builds its job again, or reports the bindings that prevent it. */
int graph_rebuild(struct gmm_graph *graph, struct job **out);
int graph_report(struct gmm_graph *graph, gmm_casualty_fn fn, void *arg);

/* Under the graph's lock: whether it is a cast of a source that lives and has changed since. */
bool binding_is_outdated(const struct binding *binding);
/* That no two tensors of a checked list overlap, as a capture needs. */
int check_apart(const struct gmm_list *list);

/* Under gmm.observer_lock. @s is held, and dead. */
void epitaph_write(struct epitaph *epitaph, struct storage *s);
void epitaph_erase(struct epitaph *epitaph);

#endif /* GRAPH_GRAPH_H */
