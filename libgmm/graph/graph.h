/* SPDX-License-Identifier: MIT */
/*
 * A graph is nodes whose operands are offsets in bindings. While every binding is alive, the graph
 * keeps a job that is ready to submit. Each binding observes its storage, and the job is dropped
 * when a storage dies. So a launch that finds a job has nothing to scan, and only the launches in
 * flight hold a freed storage.
 *
 * Scratch is packed when the capture ends, into one more binding in each place. For adopted
 * bindings a launch loads the module's epoch, and if that has changed it reads the changed slots
 * from the module's ring.
 *
 * struct graph_ops is implemented for captured and for imported graphs.
 */
#ifndef GRAPH_GRAPH_H
#define GRAPH_GRAPH_H

#include "pool/arena.h"
#include "stream/capture.h"
#include "stream/job.h"

/* Why a storage died, copied before its id's slot is reused. Any of the strings may be NULL. */
struct stale_info {
	enum stale_reason reason;
	struct storage_labels labels;
	char *description;
};

enum binding_kind {
	BINDING_NAMED,
	/* Hidden bindings, which only an imported graph has: */
	BINDING_SLOT, /* a named binding's memory at the capture; has that binding's name */
	BINDING_REFERENCED, /* other memory that nodes point at; named after the first of them */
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

	/* Protected by gmm_graph.lock. */
	char *addr; /* its current address, or its last one if it is dead */
	bool dormant; /* it is a slot that is not in use, so it may be dead */
	bool launched; /* a launch has written it since it was bound */
	uint64_t version; /* of its storage, after that launch */
	/* Set if it is bound to a result of the cast cache, which puts it in gmm_graph.results. */
	gmm_id source;
	uint64_t source_version;
	struct list link;

	/* Protected by gmm.observer_lock. The observer is attached while it is bound and alive. */
	struct observer observer;
	struct stale_info stale;
};

struct pending_binding {
	struct binding *binding;
	struct resolved_operand held; /* all NULL if it is dead, unbound or dormant */
	struct storage *replaced; /* what it was bound to before the commit */
	bool changed, dormant;
};

/* A bind transaction: the graph's new bindings, while a job is being built for them. */
struct bind_txn {
	struct gmm_graph *graph;
	struct gmm_tensor *tensors;
	struct pending_binding *pending;
	struct job *job;
	bool complete; /* every binding that a launch needs is alive */
};

/* What differs between captured and imported graphs. */
struct graph_ops {
	/* Holds the scratch or the slots. The other bindings are held already. */
	int (*hold)(struct bind_txn *txn);
	/* Adds the graph's commands to the transaction's job. */
	int (*add_commands)(struct bind_txn *txn);
	/* Counts the nodes and the edges. */
	void (*count)(const struct gmm_graph *graph, struct gmm_graph_info *info);
	/* Releases what only this kind has in the context. */
	void (*destroy)(struct gmm_graph *graph);
};

extern const struct graph_ops graph_captured_ops;

struct gmm_graph {
	struct gmm *gmm; /* NULL until graph_register() */
	const struct graph_ops *ops;
	struct context_child child;
	VEC(struct op *) nodes; /* of a captured graph */
	struct import *import; /* of an imported graph */
	size_t count, nr_named; /* of @bindings; the hidden ones come last */
	struct binding *bindings;
	struct binding **by_name; /* the named ones, sorted */
	VEC(struct binding *) written; /* in the order of job.written */
	struct gmm_scratch_area *area; /* NULL if it has no scratch */
	struct launch_order *order; /* its scratch area's or its arena's, or NULL */
	uint64_t scratch_peak;

	pthread_mutex_t lock; /* protects the rest, except @job */
	struct gmm_tensor *tensors; /* one for each binding */
	struct replay replay;
	struct list results;
	bool in_arena; /* a binding is or was in an arena, which may sleep */
	uint64_t launches;
	struct fence last_launch; /* unused if @order is set */
	struct job *job; /* protected by gmm.observer_lock */
};

/*
 * Allocates a graph without a context. The caller then adds the named bindings, sorts their names,
 * adds the operations or the hidden bindings, and calls graph_finish(). After a failure in any of
 * those steps, the graph can only be destroyed.
 */
int graph_alloc(size_t max_bindings, struct gmm_graph **out);
/* Adds @graph to a context. Must precede graph_bind_hidden() and graph_finish(). */
void graph_register(struct gmm_graph *graph, struct gmm *gmm, const struct graph_ops *ops);
/* Adds an unbound binding with the layout of @tensor. */
int graph_add_binding(struct gmm_graph *graph, const char *name, const struct gmm_tensor *tensor,
		      uint32_t role, enum gmm_place place);
/* Ends the named bindings. Returns -EEXIST if two have the same name. */
int graph_sort_names(struct gmm_graph *graph);
/* Binds a hidden binding, permanently. */
int graph_bind_hidden(struct gmm_graph *graph, size_t index, const struct gmm_tensor *tensor);
/* Takes ownership of @op, also on failure. */
int graph_add_op(struct gmm_graph *graph, struct op *op);
/* If @area is NULL, a graph with scratch gets an area of its own. */
int graph_finish(struct gmm_graph *graph, struct gmm_scratch_area *area);

struct scratch_plan {
	uint64_t *offsets; /* of each scratch buffer within its place; the caller frees it */
	bool used[2];
	uint64_t bytes[2];
	uint64_t peak;
};

/* Assigns offsets to the scratch of a capture that has ended. @plan must be zeroed. */
int graph_plan_scratch(const struct capture *capture, struct scratch_plan *plan);

/* Makes the caller, and not gmm_close(), responsible for destroying @graph. */
static inline void graph_take_ownership(struct gmm_graph *graph)
{
	context_remove(graph->gmm, &graph->child);
}

/* Checks the graph argument of a public call. */
int graph_check(const struct gmm_graph *graph);
/* Returns -EINVAL if the name or the role is reserved for the library. */
int graph_check_binding(const char *name, uint32_t role);
/* Returns -EINVAL if the binding's role forbids writes. */
int graph_check_writable(const struct binding *binding);
/* Returns -EINVAL if two tensors of a valid list overlap, which a capture does not allow. */
int graph_check_disjoint(const struct gmm_list *list);

/* Returns the named binding, or NULL. */
struct binding *graph_find(const struct gmm_graph *graph, const char *name);
/* Makes the job hold the storage of one binding. */
int graph_txn_hold(struct bind_txn *txn, size_t index);
/* Resets a binding as if it had never been bound. */
void graph_unbind(struct gmm_graph *graph, size_t index);

/* In an imported graph, the slots follow the named bindings in the same order. */
static inline size_t slot_index(const struct gmm_graph *graph, size_t named)
{
	return graph->nr_named + named;
}

static inline bool has_slot(const struct gmm_graph *graph, size_t named)
{
	return slot_index(graph, named) < graph->count;
}

static inline struct gmm_tensor bytes_at(gmm_id id, uint64_t offset, uint64_t size)
{
	return (struct gmm_tensor){ id, offset, GMM_U8, 1, { size }, { 1 } };
}

/* Takes the graph's lock, and then that of its launch order. */
void graph_lock(struct gmm_graph *graph);
void graph_unlock(struct gmm_graph *graph);

/* Rebuilds the job, or reports the bindings that prevent it. Caller holds graph_lock(). */
int graph_rebuild(struct gmm_graph *graph, struct job **out);
/* Implements gmm_graph_check(). Caller holds gmm_graph.lock. */
int graph_report_stale(struct gmm_graph *graph, gmm_casualty_fn fn, void *arg);
/* Whether it is a cached cast whose live source has been written. Caller holds gmm_graph.lock. */
bool graph_binding_is_outdated(const struct binding *binding);

/* Records why @s died. Caller holds @s and gmm.observer_lock. */
void graph_stale_info_set(struct stale_info *stale, struct storage *s);
void graph_stale_info_clear(struct stale_info *stale);

#endif /* GRAPH_GRAPH_H */
