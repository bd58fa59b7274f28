// SPDX-License-Identifier: GPL-2.0
/* Adding and querying edges. A cycle is detected only when the graph is instantiated. */
#include <string.h>

#include "graph.h"

static const CUgraphEdgeData plain;

static bool edge_valid(const struct node *from, const struct node *to, CUgraphEdgeData edge)
{
	if (edge.to_port || memcmp(edge.reserved, plain.reserved, sizeof(edge.reserved)) != 0 ||
	    edge.from_port > CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER ||
	    (edge.from_port && from->op->kind != OP_LAUNCH))
		return false;
	if (edge.type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
		return edge.from_port && to->op->kind == OP_LAUNCH;
	return !edge.type && edge.from_port != CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC;
}

/* On failure, the edges before the invalid one stay added. */
static CUresult add_edges(const struct graph *graph, const CUgraphNode *from, const CUgraphNode *to,
			  const CUgraphEdgeData *data, size_t count)
{
	if (!graph || (count && (!from || !to)))
		return CUDA_ERROR_INVALID_VALUE;
	for (size_t i = 0; i < count; i++) {
		struct node *first = node_get(from[i]), *second = node_get(to[i]);
		CUgraphEdgeData edge = data ? data[config.edge_data_each ? i : 0] : plain;

		if (!first || !second || first == second || first->graph != graph ||
		    second->graph != graph || nodes_contain(&second->dependencies, first) ||
		    !edge_valid(first, second, edge))
			return CUDA_ERROR_INVALID_VALUE;
		node_depend(second, first, edge);
	}
	return CUDA_SUCCESS;
}

CUresult cuGraphAddDependencies(CUgraph hGraph, const CUgraphNode *from, const CUgraphNode *to,
				size_t numDependencies)
{
	return CALL(NEED_CONTEXT, add_edges(graph_get(hGraph), from, to, NULL, numDependencies));
}

CUresult cuGraphAddDependencies_v2(CUgraph hGraph, const CUgraphNode *from, const CUgraphNode *to,
				   const CUgraphEdgeData *edgeData, size_t numDependencies)
{
	return CALL(NEED_CONTEXT,
		    add_edges(graph_get(hGraph), from, to, edgeData, numDependencies));
}

/* Lists the edges into @nodes. Without @from it only counts, and @to may be NULL. */
static CUresult list_edges(const struct nodes *nodes, CUgraphNode *from, CUgraphNode *to,
			   CUgraphEdgeData *data, size_t *count)
{
	size_t found = 0;

	if (!count || (data && !from))
		return CUDA_ERROR_INVALID_VALUE;
	for (size_t i = 0; i < nodes->count; i++) {
		const struct node *node = nodes->at[i];

		for (size_t j = 0; j < node->dependencies.count; j++, found++) {
			if (!from || found >= *count)
				continue;
			if (data)
				data[found] = node->edges[j];
			else if (memcmp(&node->edges[j], &plain, sizeof(plain)) != 0)
				return CUDA_ERROR_LOSSY_QUERY;
			from[found] = node->dependencies.at[j]->handle;
			if (to)
				to[found] = node->handle;
		}
	}
	for (size_t i = found; from && i < *count; i++) {
		from[i] = NULL;
		if (to)
			to[i] = NULL;
	}
	if (!from || found < *count)
		*count = found;
	return CUDA_SUCCESS;
}

static CUresult get_edges(const struct graph *graph, CUgraphNode *from, CUgraphNode *to,
			  CUgraphEdgeData *data, size_t *count)
{
	struct nodes all;
	CUresult result;

	if (!graph || !from != !to)
		return CUDA_ERROR_INVALID_VALUE;
	all = nodes_shuffled(&graph->nodes);
	result = list_edges(&all, from, to, data, count);
	nodes_clear(&all);
	return result;
}

CUresult cuGraphGetEdges(CUgraph hGraph, CUgraphNode *from, CUgraphNode *to, size_t *numEdges)
{
	return CALL(NEED_CONTEXT, get_edges(graph_get(hGraph), from, to, NULL, numEdges));
}

CUresult cuGraphGetEdges_v2(CUgraph hGraph, CUgraphNode *from, CUgraphNode *to,
			    CUgraphEdgeData *edgeData, size_t *numEdges)
{
	return CALL(NEED_CONTEXT, get_edges(graph_get(hGraph), from, to, edgeData, numEdges));
}

static CUresult get_dependencies(struct node *node, CUgraphNode *from, CUgraphEdgeData *data,
				 size_t *count)
{
	if (!node)
		return CUDA_ERROR_INVALID_VALUE;
	return list_edges(&(struct nodes){ &node, 1 }, from, NULL, data, count);
}

CUresult cuGraphNodeGetDependencies_v2(CUgraphNode hNode, CUgraphNode *dependencies,
				       CUgraphEdgeData *edgeData, size_t *numDependencies)
{
	return CALL(NEED_CONTEXT,
		    get_dependencies(node_get(hNode), dependencies, edgeData, numDependencies));
}
