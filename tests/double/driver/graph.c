// SPDX-License-Identifier: GPL-2.0
/* Making graphs, node by node or from a capture. */
#include <stdlib.h>

#include "graph.h"

static const struct handle_type node_type = { .part = true };

void nodes_push(struct nodes *nodes, struct node *node)
{
	nodes->at = xgrow(nodes->at, nodes->count, sizeof(struct node *));
	nodes->at[nodes->count++] = node;
}

static bool nodes_hold(const struct nodes *nodes, const struct node *node)
{
	for (size_t i = 0; i < nodes->count; i++)
		if (nodes->at[i] == node)
			return true;
	return false;
}

void nodes_merge(struct nodes *into, const struct nodes *from)
{
	for (size_t i = 0; i < from->count; i++)
		if (!nodes_hold(into, from->at[i]))
			nodes_push(into, from->at[i]);
}

void nodes_clear(struct nodes *nodes)
{
	free(nodes->at);
	*nodes = (struct nodes){};
}

struct graph *graph_new(void)
{
	return xcalloc(sizeof(struct graph));
}

void graph_release(void *object)
{
	struct graph *graph = object;

	for (size_t i = 0; i < graph->nodes.count; i++) {
		struct node *node = graph->nodes.at[i];

		handle_free(&node_type, node->handle);
		nodes_clear(&node->dependencies);
		nodes_clear(&node->dependents);
		free(node->arguments);
		free(node->op);
		free(node);
	}
	nodes_clear(&graph->nodes);
	free(graph);
}

static const struct handle_type graph_type = { .release = graph_release };

struct graph *graph_get(CUgraph handle)
{
	return handle_get(&graph_type, handle);
}

struct node *node_get(CUgraphNode handle)
{
	return handle_get(&node_type, handle);
}

CUgraph graph_publish(struct graph *graph)
{
	return handle_new(&graph_type, graph);
}

static CUresult graph_create(CUgraph *out, unsigned int flags)
{
	if (!out || flags)
		return CUDA_ERROR_INVALID_VALUE;
	*out = graph_publish(graph_new());
	return CUDA_SUCCESS;
}

CUresult cuGraphCreate(CUgraph *phGraph, unsigned int flags)
{
	return CALL(NEED_CONTEXT, graph_create(phGraph, flags));
}

static CUresult graph_destroy(CUgraph handle)
{
	return handle_free(&graph_type, handle) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGraphDestroy(CUgraph hGraph)
{
	return CALL(NEED_CONTEXT, capture_bars_unsafe() ?: graph_destroy(hGraph));
}

static bool dependencies_valid(const struct graph *graph, const CUgraphNode *handles, size_t count)
{
	static uint64_t pass;

	pass++;
	for (size_t i = 0; i < count; i++) {
		struct node *node = handles ? node_get(handles[i]) : NULL;

		if (!node || node->graph != graph || node->seen == pass)
			return false;
		node->seen = pass;
	}
	return true;
}

static struct node *node_new(struct graph *graph, const struct nodes *dependencies, struct op *op)
{
	struct node *node = xcalloc(sizeof(*node));

	*node = (struct node){ graph, handle_new(&node_type, node), graph->nodes.count, op };
	for (size_t i = 0; i < dependencies->count; i++) {
		nodes_push(&node->dependencies, dependencies->at[i]);
		nodes_push(&dependencies->at[i]->dependents, node);
	}
	nodes_push(&graph->nodes, node);
	return node;
}

/* Adds a node after @ends, which it then replaces. */
void graph_append(struct graph *graph, struct nodes *ends, struct op *op)
{
	struct node *node = node_new(graph, ends, op);

	ends->count = 0;
	nodes_push(ends, node);
}

/* Whether every node is one of @ends or comes before one. */
bool graph_ends_in(const struct graph *graph, const struct nodes *ends)
{
	for (size_t i = 0; i < graph->nodes.count; i++) {
		const struct node *node = graph->nodes.at[i];

		if (!node->dependents.count && !nodes_hold(ends, node))
			return false;
	}
	return true;
}

/* Takes @op over, even if it fails. */
static CUresult add_node(CUgraphNode *out, CUgraph handle, const CUgraphNode *handles, size_t count,
			 struct op *op)
{
	struct graph *graph = graph_get(handle);
	struct nodes dependencies = {};

	if (!out || !graph || !dependencies_valid(graph, handles, count) || copy_check_node(op)) {
		free(op);
		return CUDA_ERROR_INVALID_VALUE;
	}
	for (size_t i = 0; i < count; i++)
		nodes_push(&dependencies, node_get(handles[i]));
	*out = node_new(graph, &dependencies, op)->handle;
	nodes_clear(&dependencies);
	return CUDA_SUCCESS;
}

CUresult cuGraphAddKernelNode(CUgraphNode *phGraphNode, CUgraph hGraph,
			      const CUgraphNode *dependencies, size_t numDependencies,
			      const CUDA_KERNEL_NODE_PARAMS *nodeParams)
{
	struct op *op;

	return CALL(NEED_CONTEXT,
		    launch_from_params(nodeParams, &op) ?:
			    add_node(phGraphNode, hGraph, dependencies, numDependencies, op));
}

CUresult cuGraphAddMemcpyNode(CUgraphNode *phGraphNode, CUgraph hGraph,
			      const CUgraphNode *dependencies, size_t numDependencies,
			      const CUDA_MEMCPY3D *copyParams, CUcontext ctx)
{
	struct op *op;

	return CALL(NEED_CONTEXT,
		    context_check(ctx)				   ?:
			    copy_from_params(copyParams, ctx, &op) ?:
			    add_node(phGraphNode, hGraph, dependencies, numDependencies, op));
}

CUresult cuGraphAddMemsetNode(CUgraphNode *phGraphNode, CUgraph hGraph,
			      const CUgraphNode *dependencies, size_t numDependencies,
			      const CUDA_MEMSET_NODE_PARAMS *memsetParams, CUcontext ctx)
{
	struct op *op;

	return CALL(NEED_CONTEXT,
		    context_check(ctx)				     ?:
			    fill_from_params(memsetParams, ctx, &op) ?:
			    add_node(phGraphNode, hGraph, dependencies, numDependencies, op));
}

CUresult cuGraphAddHostNode(CUgraphNode *phGraphNode, CUgraph hGraph,
			    const CUgraphNode *dependencies, size_t numDependencies,
			    const CUDA_HOST_NODE_PARAMS *nodeParams)
{
	struct op *op;

	return CALL(NEED_CONTEXT,
		    host_from_params(nodeParams, &op) ?:
			    add_node(phGraphNode, hGraph, dependencies, numDependencies, op));
}

/* It holds a wait for a point that is long past. */
CUresult cuGraphAddEmptyNode(CUgraphNode *phGraphNode, CUgraph hGraph,
			     const CUgraphNode *dependencies, size_t numDependencies)
{
	return CALL(NEED_CONTEXT, add_node(phGraphNode, hGraph, dependencies, numDependencies,
					   op_new(&(struct op){ .kind = OP_WAIT }, 0)));
}
