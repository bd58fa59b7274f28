// SPDX-License-Identifier: GPL-2.0
/*
 * Graphs. An executable is a copy of a graph's operations in the order least like the
 * one they were added in, so that a missing edge shows. A launch queues them as they
 * are, without looking at the addresses in them.
 */
#include <stdlib.h>

#include "driver.h"

struct node {
	const struct graph *graph;
	CUgraphNode handle;
	struct op *op;
	size_t dependencies;
	size_t unmet; /* scratch for instantiate() */
	struct node **dependents; /* oldest first */
	size_t dependent_count;
};

struct graph {
	struct node **nodes;
	size_t count;
};

struct executable {
	struct point last_launch;
	size_t count;
	struct op *ops[];
};

static const struct handle_type node_type = { .part = true };

static void graph_release(void *object)
{
	struct graph *graph = object;

	for (size_t i = 0; i < graph->count; i++) {
		struct node *node = graph->nodes[i];

		handle_free(&node_type, node->handle);
		free(node->dependents);
		free(node->op);
		free(node);
	}
	free(graph->nodes);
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

static CUresult graph_create(CUgraph *out, unsigned int flags)
{
	if (!out || flags)
		return CUDA_ERROR_INVALID_VALUE;
	*out = handle_new(&graph_type, xcalloc(sizeof(struct graph)));
	return CUDA_SUCCESS;
}

CUresult cuGraphCreate(CUgraph *phGraph, unsigned int flags)
{
	return CALL(NEED_CONTEXT, graph_create(phGraph, flags));
}

CUresult cuGraphDestroy(CUgraph hGraph)
{
	return CALL(NEED_CONTEXT, destroy(&graph_type, hGraph));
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

static void push_node(struct node ***array, size_t *count, struct node *node)
{
	*array = xgrow(*array, *count, sizeof(struct node *));
	(*array)[(*count)++] = node;
}

/* Takes @op over, even if it fails. */
static CUresult add_node(CUgraphNode *out, CUgraph handle, const CUgraphNode *dependencies,
			 size_t count, struct op *op)
{
	struct graph *graph = handle_get(&graph_type, handle);
	struct node *node;

	if (!out || !graph || !dependencies_valid(graph, dependencies, count)) {
		free(op);
		return CUDA_ERROR_INVALID_VALUE;
	}

	node = xcalloc(sizeof(*node));
	*node = (struct node){ graph, handle_new(&node_type, node), op, count };
	for (size_t i = 0; i < count; i++) {
		struct node *before = handle_get(&node_type, dependencies[i]);

		push_node(&before->dependents, &before->dependent_count, node);
	}
	push_node(&graph->nodes, &graph->count, node);
	*out = node->handle;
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

static CUresult copy_in_context(const CUDA_MEMCPY3D *params, CUcontext context, struct op **out)
{
	return context_is_primary(context) ? copy_from_params(params, out) :
					     CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuGraphAddMemcpyNode(CUgraphNode *phGraphNode, CUgraph hGraph,
			      const CUgraphNode *dependencies, size_t numDependencies,
			      const CUDA_MEMCPY3D *copyParams, CUcontext ctx)
{
	struct op *op;

	return CALL(NEED_CONTEXT,
		    copy_in_context(copyParams, ctx, &op) ?:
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
	struct node **ready = NULL;
	size_t ready_count = 0;

	/* The other flags need cuGraphInstantiateWithParams, or a launch from the device. */
	if (!out || !graph ||
	    (flags & ~(CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH |
		       CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY)))
		return CUDA_ERROR_INVALID_VALUE;

	for (size_t i = 0; i < graph->count; i++) {
		struct node *node = graph->nodes[i];

		node->unmet = node->dependencies;
		if (!node->unmet)
			push_node(&ready, &ready_count, node);
	}

	/* Edges point to newer nodes, so the newest that is ready is always on top. */
	executable = xcalloc(sizeof(*executable) + graph->count * sizeof(struct op *));
	while (ready_count) {
		const struct node *node = ready[--ready_count];

		executable->ops[executable->count++] = clone_checked(node->op);
		for (size_t i = 0; i < node->dependent_count; i++)
			if (!--node->dependents[i]->unmet)
				push_node(&ready, &ready_count, node->dependents[i]);
	}
	free(ready);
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
	return CALL(NEED_CONTEXT, destroy(&executable_type, hGraphExec));
}

static CUresult graph_launch(CUgraphExec handle, CUstream stream_handle)
{
	struct executable *executable = handle_get(&executable_type, handle);
	struct stream *stream = stream_get(stream_handle);

	if (!executable)
		return CUDA_ERROR_INVALID_VALUE;
	if (!stream)
		return CUDA_ERROR_INVALID_HANDLE;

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
