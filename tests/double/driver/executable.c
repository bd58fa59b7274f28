// SPDX-License-Identifier: GPL-2.0
/*
 * Executable graphs. An executable runs copies of its graph's operations in the valid order that
 * differs most from insertion order, to expose missing edges. A launch queues copies of them
 * without validating their addresses.
 */
#include <stdlib.h>

#include "graph.h"

static void executable_release(void *object)
{
	struct executable *executable = object;

	for (size_t i = 0; i < executable->count; i++) {
		if (executable->steps[i].child)
			executable_release(executable->steps[i].child);
		free(executable->steps[i].op);
		free(executable->steps[i].edges);
		free(executable->steps[i].dependencies);
	}
	free(executable->order);
	free(executable);
}

static const struct handle_type executable_type = { .release = executable_release };

struct executable *executable_get(CUgraphExec handle)
{
	return handle_get(&executable_type, handle);
}

static struct step step_of(const struct node *node)
{
	struct step step = { .op = op_clone(node->op),
			     .dependency_count = node->dependencies.count };

	if (step.dependency_count) {
		step.dependencies = xcalloc(step.dependency_count * sizeof(*step.dependencies));
		step.edges = xcalloc(step.dependency_count * sizeof(*step.edges));
	}
	for (size_t i = 0; i < step.dependency_count; i++) {
		step.dependencies[i] = node->dependencies.at[i]->index;
		step.edges[i] = node->edges[i];
	}
	return step;
}

/* Sorts the nodes topologically. Returns false if the graph has a cycle. */
static bool execution_order(const struct graph *graph, size_t **out)
{
	size_t *order = NULL, count = 0;
	struct nodes ready = {};

	for (size_t i = 0; i < graph->nodes.count; i++) {
		struct node *node = graph->nodes.at[i];

		node->pending_deps = node->dependencies.count;
		if (!node->pending_deps)
			nodes_push(&ready, node);
	}

	for (size_t oldest = 0; ready.count > oldest;) {
		const struct node *node = ready.at[config.interleave ? oldest++ : --ready.count];

		order = xgrow(order, count, sizeof(*order));
		order[count++] = node->index;
		for (size_t i = 0; i < node->dependents.count; i++)
			if (!--node->dependents.at[i]->pending_deps)
				nodes_push(&ready, node->dependents.at[i]);
	}
	nodes_clear(&ready);
	*out = order;
	return count == graph->nodes.count;
}

/* Returns NULL if the graph or a child graph has a cycle. */
static struct executable *executable_new(const struct graph *graph)
{
	struct executable *executable =
		xcalloc(sizeof(*executable) + graph->nodes.count * sizeof(struct step));
	bool good = execution_order(graph, &executable->order);

	while (good && executable->count < graph->nodes.count) {
		const struct node *node = graph->nodes.at[executable->count];
		struct step *step = &executable->steps[executable->count++];

		*step = step_of(node);
		if (node->child) {
			step->child = executable_new(node->child);
			good = step->child;
		}
	}
	if (good)
		return executable;
	executable_release(executable);
	return NULL;
}

static CUresult instantiate(CUgraphExec *out, CUgraph handle, unsigned long long flags)
{
	struct graph *graph = graph_get(handle);
	struct executable *executable;

	/* The other flags need cuGraphInstantiateWithParams, or a launch from the device. */
	if (!out || !graph ||
	    (flags & ~(CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH |
		       CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY)))
		return CUDA_ERROR_INVALID_VALUE;

	if (graph_allocates(graph))
		die("running a graph that allocates memory is not modelled");
	if (graph->instantiated && graph_is_device_updatable(graph))
		return CUDA_ERROR_NOT_SUPPORTED;
	executable = executable_new(graph);
	if (!executable)
		return CUDA_ERROR_INVALID_VALUE;
	executable->flags = flags;
	executable->device_updatable = graph_is_device_updatable(graph);
	graph->instantiated = true;
	*out = handle_new(&executable_type, executable);
	counters.instantiations++;
	return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *phGraphExec, CUgraph hGraph,
				     unsigned long long flags)
{
	return CALL(NEED_CONTEXT, instantiate(phGraphExec, hGraph, flags));
}

static CUresult get_flags(const struct executable *executable, cuuint64_t *out)
{
	return executable ? PUT(out, executable->flags) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGraphExecGetFlags(CUgraphExec hGraphExec, cuuint64_t *flags)
{
	return CALL(NEED_CONTEXT, get_flags(executable_get(hGraphExec), flags));
}

static CUresult executable_destroy(CUgraphExec handle)
{
	return handle_free(&executable_type, handle) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGraphExecDestroy(CUgraphExec hGraphExec)
{
	return CALL(NEED_CONTEXT, capture_check_unsafe() ?: executable_destroy(hGraphExec));
}

static void queue_steps(const struct executable *executable, struct stream *stream)
{
	for (size_t i = 0; i < executable->count; i++) {
		const struct step *step = &executable->steps[executable->order[i]];

		if (step->child)
			queue_steps(step->child, stream);
		else if (step->op->kind == OP_MARKER)
			event_run_node(&step->op->marker, stream);
		else
			queue_push(stream, op_clone(step->op));
	}
}

static CUresult graph_launch(CUgraphExec handle, CUstream stream_handle)
{
	struct executable *executable = executable_get(handle);
	struct stream *stream;
	CUresult result;

	if (!executable)
		return CUDA_ERROR_INVALID_VALUE;
	result = stream_use(stream_handle, &stream);
	result = result ?: capture_check_stream(stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
	if (result)
		return result;

	/* Launches of one executable are serialised, across streams too. */
	queue_push_wait(stream, executable->last_launch);
	queue_steps(executable, stream);
	executable->last_launch = queue_end(stream);
	counters.graph_launches++;
	return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec hGraphExec, CUstream hStream)
{
	return CALL(NEED_CONTEXT, graph_launch(hGraphExec, hStream));
}
