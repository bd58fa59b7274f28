/* SPDX-License-Identifier: MIT */
/*
 * A graph is operations whose operands count from bindings. While every binding
 * is alive it keeps a job, ready to submit. Each binding observes its storage,
 * and a death drops that job: so a launch that finds one has nothing to scan,
 * and a freed storage is held by nothing but the launches in flight.
 */
#ifndef GRAPH_GRAPH_H
#define GRAPH_GRAPH_H

#include "pool/arena.h"
#include "stream/job.h"

/* What a storage's slot will forget. Any of the strings may be missing. */
struct epitaph {
	enum stale_reason fate;
	struct storage_labels notes;
	char *story;
};

/* Only an imported graph has the last two, which are hidden. */
enum binding_kind {
	BINDING_NAMED,
	BINDING_SLOT, /* named after the binding that it serves */
	BINDING_REACHED, /* named after the first node that points at it */
};

struct binding {
	struct gmm_graph *graph;
	char *name;
	uint64_t extent;
	enum gmm_role role;
	enum gmm_place place;
	enum binding_kind kind;
	bool written, read_first;
	bool typed, has_memset; /* in an imported graph */

	/* Under gmm_graph.lock. */
	char *addr; /* where it is, or was last */
	bool dormant; /* it is a slot that is not needed, and may be dead */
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
	struct context_child child;
	VEC(struct op *) ops;
	struct import *import; /* instead of those */
	size_t count, nr_visible;
	struct binding *bindings;
	struct binding **by_name; /* the visible ones */
	VEC(struct binding *) written; /* in the order of its job's */
	struct gmm_scratch_area *area; /* NULL if it has no scratch */
	struct launch_order *turn; /* its area's or its arena's, or NULL */
	uint64_t scratch_peak;

	pthread_mutex_t lock; /* guards the rest, but for @job */
	struct gmm_tensor *tensors; /* one for each binding */
	struct replay replay;
	struct list results;
	uint64_t launches;
	struct fence last_launch; /* unless its turn has that */
	struct job *job; /* under gmm.observer_lock */
};

/*
 * A graph is made in these steps: all of its bindings, in order; graph_index();
 * its operations, or else its hidden bindings; graph_finish(). After a failure it can only be destroyed.
 */
int graph_create(struct gmm *gmm, size_t nr_bindings, struct gmm_graph **out);
/* Takes the layout of @tensor, and not its id. */
int graph_add_binding(struct gmm_graph *graph, const char *name, const struct gmm_tensor *tensor,
		      uint32_t role, enum gmm_place place);
int graph_index(struct gmm_graph *graph);
/* Gives a hidden binding its tensor, for good. */
int graph_attach(struct gmm_graph *graph, size_t index, const struct gmm_tensor *tensor);
/* Takes @op over, even on failure. */
int graph_add(struct gmm_graph *graph, struct op *op);
/* @area is NULL for one of its own. */
int graph_finish(struct gmm_graph *graph, struct gmm_scratch_area *area);

/* Whoever calls this destroys the graph, and gmm_close() does not. */
static inline void graph_own(struct gmm_graph *graph)
{
	context_remove(graph->gmm, &graph->child);
}

/* That a caller may give a binding this name and role. */
int check_binding(const char *name, uint32_t role);
int check_may_write(const struct binding *binding);

/* Leaves a binding as if it had never been bound. */
void graph_unbind(struct gmm_graph *graph, size_t index);

int graph_check(const struct gmm_graph *graph);
struct binding *graph_find(const struct gmm_graph *graph, const char *name);

static inline struct gmm_tensor bytes_at(gmm_id id, uint64_t offset, uint64_t size)
{
	return (struct gmm_tensor){ id, offset, GMM_U8, 1, { size }, { 1 } };
}

/* The graph's lock, and its turn's. */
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
