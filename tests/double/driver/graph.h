/* SPDX-License-Identifier: GPL-2.0 */
/* The insides of graphs and executables. Nodes and edges are only ever added. */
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
	struct arguments *arguments; /* a kernel's, once the client has asked for them */
	uint64_t seen; /* scratch for dependencies_valid() */
	size_t unmet; /* scratch for instantiate() */
};

struct graph {
	struct nodes nodes; /* oldest first */
	CUgraph lent; /* a child graph's handle */
	bool instantiated;
};

bool nodes_hold(const struct nodes *nodes, const struct node *node);
void nodes_push(struct nodes *nodes, struct node *node);
struct graph *graph_get(CUgraph handle);
struct node *node_get(CUgraphNode handle);
struct node *node_new(struct graph *graph, struct op *op);
void node_depend(struct node *node, struct node *from, CUgraphEdgeData edge);
struct graph *graph_clone(const struct graph *graph);
void node_adopt(struct node *node, const struct graph *child);
bool graph_allocates(const struct graph *graph);
bool graph_is_updatable(const struct graph *graph);

/* inspect.c */

struct nodes nodes_shuffled(const struct nodes *nodes);

/* executable.c */

/* What an executable keeps of a node. It has the node's index. */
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
	bool updatable; /* from the device, and so not from the host */
	size_t *order; /* the indices of the steps, as they run */
	size_t count;
	struct step steps[];
};

struct executable *executable_get(CUgraphExec handle);

#endif /* GRAPH_H */
