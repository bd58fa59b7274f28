/* SPDX-License-Identifier: MIT */
/* Bindings that the caller need not know of: the results of casts that the cache has recorded. */
#ifndef GRAPH_SCRATCH_H
#define GRAPH_SCRATCH_H

#include "graph/graph.h"

#define SCRATCH_NAME_MAX 40

/* The caller's bindings, and behind them one for each result that those leave out. */
struct full_list {
	struct gmm_list list;
	char (*scratch_names)[SCRATCH_NAME_MAX];
};

/* Release it on failure too. */
int full_list_init(struct full_list *full, const struct gmm_list *theirs, const struct list *ops);
void full_list_release(struct full_list *full);

/* Marks the bindings from @first on, which are bound. */
int scratch_mark(struct gmm_graph *graph, size_t first);
/* Allocates and binds those that are marked, in a graph from a file. */
int scratch_provide(struct gmm_graph *graph);

#endif /* GRAPH_SCRATCH_H */
