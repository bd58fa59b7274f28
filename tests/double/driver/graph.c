// SPDX-License-Identifier: GPL-2.0
/*
 * Graphs. An executable is a copy of a graph's operations in the order least like the
 * one they were added in, so that a missing edge shows. A launch queues them as they
 * are, without looking at the addresses in them.
 */
#include <stdlib.h>

#include "work.h"

struct node {
	const struct graph *graph;
	CUgraphNode handle;
	struct op *op;
	size_t dependencies;
	size_t unmet; /* scratch for instantiate() */
	struct nodes dependents; /* oldest first */
};

struct graph {
	struct nodes nodes;
};

struct executable {
	struct point last_launch;
	size_t count;
	struct op *ops[];
};

static const struct handle_type node_type = { .part = true };

static void nodes_push(struct nodes *nodes, struct node *node)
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
		nodes_clear(&node->dependents);
		free(node->op);
		free(node);
	}
	nodes_clear(&graph->nodes);
	free(graph);
}

static void executable_release(void *object)
{
	struct executable *executable = object;

	for (size_t i = 0; i < executable->count; i++)
		free(executable->ops[i]);
	free(executable);
}

static const struct handle_type graph_type = { .release = graph_release };
static const struct handle_type executable_type = { .release = executable_release };

static CUresult destroy(const struct handle_type *type, const void *handle)
{
	return handle_free(type, handle) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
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

CUresult cuGraphDestroy(CUgraph hGraph)
{
	return CALL(NEED_CONTEXT, capture_bars_unsafe() ?: destroy(&graph_type, hGraph));
}

static bool dependencies_valid(const struct graph *graph, const CUgraphNode *handles, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		const struct node *node = handles ? handle_get(&node_type, handles[i]) : NULL;

		if (!node || node->graph != graph)
			return false;
		for (size_t j = 0; j < i; j++)
			if (handles[j] == handles[i])
				return false;
	}
	return true;
}

static struct node *node_new(struct graph *graph, const struct nodes *dependencies, struct op *op)
{
	struct node *node = xcalloc(sizeof(*node));

	*node = (struct node){ graph, handle_new(&node_type, node), op, dependencies->count };
	for (size_t i = 0; i < dependencies->count; i++)
		nodes_push(&dependencies->at[i]->dependents, node);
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
	struct graph *graph = handle_get(&graph_type, handle);
	struct nodes dependencies = {};

	if (!out || !graph || !dependencies_valid(graph, handles, count) || copy_check_node(op)) {
		free(op);
		return CUDA_ERROR_INVALID_VALUE;
	}
	for (size_t i = 0; i < count; i++)
		nodes_push(&dependencies, handle_get(&node_type, handles[i]));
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

static struct op *clone_checked(const struct op *op)
{
	if (op->kind == OP_LAUNCH && !module_is_loaded(op->launch.module))
		die("a graph uses kernel %s, whose module has been unloaded",
		    op->launch.twin->name);
	return op_clone(op);
}

static CUresult instantiate(CUgraphExec *out, CUgraph handle, unsigned long long flags)
{
	const struct graph *graph = handle_get(&graph_type, handle);
	struct executable *executable;
	struct nodes ready = {};

	/* The other flags need cuGraphInstantiateWithParams, or a launch from the device. */
	if (!out || !graph ||
	    (flags & ~(CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH |
		       CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY)))
		return CUDA_ERROR_INVALID_VALUE;

	for (size_t i = 0; i < graph->nodes.count; i++) {
		struct node *node = graph->nodes.at[i];

		node->unmet = node->dependencies;
		if (!node->unmet)
			nodes_push(&ready, node);
	}

	/* Edges point to newer nodes, so the newest that is ready is always on top. */
	executable = xcalloc(sizeof(*executable) + graph->nodes.count * sizeof(struct op *));
	while (ready.count) {
		const struct node *node = ready.at[--ready.count];

		executable->ops[executable->count++] = clone_checked(node->op);
		for (size_t i = 0; i < node->dependents.count; i++)
			if (!--node->dependents.at[i]->unmet)
				nodes_push(&ready, node->dependents.at[i]);
	}
	nodes_clear(&ready);
	*out = handle_new(&executable_type, executable);
	return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *phGraphExec, CUgraph hGraph,
				     unsigned long long flags)
{
	return CALL(NEED_CONTEXT, instantiate(phGraphExec, hGraph, flags));
}

CUresult cuGraphExecDestroy(CUgraphExec hGraphExec)
{
	return CALL(NEED_CONTEXT, capture_bars_unsafe() ?: destroy(&executable_type, hGraphExec));
}

static CUresult graph_launch(CUgraphExec handle, CUstream stream_handle)
{
	struct executable *executable = handle_get(&executable_type, handle);
	struct stream *stream;
	CUresult result;

	if (!executable)
		return CUDA_ERROR_INVALID_VALUE;
	result = stream_use(stream_handle, &stream);
	result = result ?: capture_bars_stream(stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
	if (result)
		return result;

	/* Launches of one executable are serialised, across streams too. */
	queue_push_wait(stream, executable->last_launch);
	for (size_t i = 0; i < executable->count; i++)
		queue_push(stream, clone_checked(executable->ops[i]));
	executable->last_launch = queue_end(stream);
	counters.graph_launches++;
	return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec hGraphExec, CUstream hStream)
{
	return CALL(NEED_CONTEXT, graph_launch(hGraphExec, hStream));
}
