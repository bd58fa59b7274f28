/* SPDX-License-Identifier: GPL-2.0 */
/* The insides of graphs and executables. Nodes are only added, so edges point to newer ones. */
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
	struct nodes dependents; /* oldest first */
	struct arguments *arguments; /* a kernel's, once the client has asked for them */
	uint64_t seen; /* scratch for dependencies_valid() */
	size_t unmet; /* scratch for instantiate() */
};

struct graph {
	struct nodes nodes; /* oldest first */
};

void nodes_push(struct nodes *nodes, struct node *node);
struct graph *graph_get(CUgraph handle);
struct node *node_get(CUgraphNode handle);

/* executable.c */

/* What an executable keeps of a node. It has the node's index. */
struct step {
	struct op *op;
	size_t *dependencies;
	size_t dependency_count;
};

struct executable {
	struct point last_launch;
	size_t *order; /* the indices of the steps, as they run */
	size_t count;
	struct step steps[];
};

struct executable *executable_get(CUgraphExec handle);

#endif /* GRAPH_H */
