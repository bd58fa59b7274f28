// SPDX-License-Identifier: GPL-2.0
/* Reading a graph back: its nodes and their types. */
#include <stdlib.h>

#include "graph.h"

/* Sattolo's shuffle, which leaves no node in its place. The seed is fixed, so runs repeat. */
struct nodes nodes_shuffled(const struct nodes *nodes)
{
	unsigned short seed[3] = { 1, 2, 3 };
	struct nodes all = {};

	for (size_t i = 0; i < nodes->count; i++) {
		size_t other = i ? (size_t)nrand48(seed) % i : 0;

		nodes_push(&all, nodes->at[i]);
		all.at[i] = all.at[other];
		all.at[other] = nodes->at[i];
	}
	return all;
}

static CUresult get_nodes(const struct graph *graph, CUgraphNode *out, size_t *count)
{
	struct nodes all;

	if (!graph || !count)
		return CUDA_ERROR_INVALID_VALUE;
	if (!out)
		return PUT(count, graph->nodes.count);

	all = nodes_shuffled(&graph->nodes);
	for (size_t i = 0; i < *count; i++)
		out[i] = i < all.count ? all.at[i]->handle : NULL;
	if (*count > all.count)
		*count = all.count;
	nodes_clear(&all);
	return CUDA_SUCCESS;
}

CUresult cuGraphGetNodes(CUgraph hGraph, CUgraphNode *nodes, size_t *numNodes)
{
	return CALL(NEED_CONTEXT, get_nodes(graph_get(hGraph), nodes, numNodes));
}

static CUresult get_type(const struct node *node, CUgraphNodeType *out)
{
	return node ? PUT(out, op_node_type(node->op)) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGraphNodeGetType(CUgraphNode hNode, CUgraphNodeType *type)
{
	return CALL(NEED_CONTEXT, get_type(node_get(hNode), type));
}

static CUresult get_child(const struct node *node, CUgraph *out)
{
	return node && node->child ? PUT(out, node->child->child_handle) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGraphChildGraphNodeGetGraph(CUgraphNode hNode, CUgraph *phGraph)
{
	return CALL(NEED_CONTEXT, get_child(node_get(hNode), phGraph));
}
