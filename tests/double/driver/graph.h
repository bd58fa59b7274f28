/* SPDX-License-Identifier: GPL-2.0 */
/* The internals of graphs and executables. Nodes and edges are never removed. */
#ifndef GRAPH_H
#define GRAPH_H

#include "work.h"

/* graph.c */

struct node {
	const struct graph *graph;
	CUgraphNode handle;
	size_t index; /* among its graph's nodes */
	struct op *op;
	struct nodes dependencies; /* in the client's order */
	CUgraphEdgeData *edges; /* one for each of them */
	struct nodes dependents; /* oldest first */
	struct graph *child;
	uint64_t number; /* never repeats */
	uint64_t original; /* the number of the node that it is a clone of */
	struct arguments *arguments; /* a kernel's; built on first request */
	uint64_t seen; /* scratch for dependencies_valid() */
	size_t pending_deps; /* scratch for instantiate() */
};

struct graph {
	struct nodes nodes; /* oldest first */
	CUgraph child_handle; /* a child graph's handle */
	bool instantiated;
};

bool nodes_contain(const struct nodes *nodes, const struct node *node);
void nodes_push(struct nodes *nodes, struct node *node);
struct graph *graph_get(CUgraph handle);
struct node *node_get(CUgraphNode handle);
struct node *node_new(struct graph *graph, struct op *op);
void node_depend(struct node *node, struct node *from, CUgraphEdgeData edge);
struct graph *graph_clone(const struct graph *graph);
void node_set_child(struct node *node, const struct graph *child);
bool graph_allocates(const struct graph *graph);
bool graph_is_device_updatable(const struct graph *graph);

/* inspect.c */

struct nodes nodes_shuffled(const struct nodes *nodes);

/* executable.c */

/* An executable's copy of a node, at the same index as the node. */
struct step {
	struct op *op;
	struct executable *child;
	size_t *dependencies;
	CUgraphEdgeData *edges;
	size_t dependency_count;
};

struct executable {
	struct point last_launch;
	cuuint64_t flags;
	bool device_updatable; /* from the device, which rules out host updates */
	size_t *order; /* the indices of the steps, as they run */
	size_t count;
	struct step steps[];
};

struct executable *executable_get(CUgraphExec handle);

#endif /* GRAPH_H */
