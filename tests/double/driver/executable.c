// SPDX-License-Identifier: GPL-2.0
/*
 * Executable graphs. One runs a copy of a graph's operations in the order least like the
 * one they were added in, so that a missing edge shows. A launch queues copies of them as they
 * are, without looking at the addresses in them.
 */
#include <stdlib.h>

#include "graph.h"

static void executable_release(void *object)
{
	struct executable *executable = object;

	for (size_t i = 0; i < executable->count; i++) {
		free(executable->steps[i].op);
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
	struct step step = { op_clone(node->op), NULL, node->dependencies.count };

	if (step.dependency_count)
		step.dependencies = xcalloc(step.dependency_count * sizeof(*step.dependencies));
	for (size_t i = 0; i < step.dependency_count; i++)
		step.dependencies[i] = node->dependencies.at[i]->index;
	return step;
}

static size_t *running_order(const struct graph *graph)
{
	size_t *order = NULL, count = 0;
	struct nodes ready = {};

	for (size_t i = 0; i < graph->nodes.count; i++) {
		struct node *node = graph->nodes.at[i];

		node->unmet = node->dependencies.count;
		if (!node->unmet)
			nodes_push(&ready, node);
	}

	/* Edges point to newer nodes, so the newest that is ready is always on top. */
	for (size_t oldest = 0; ready.count > oldest;) {
		const struct node *node = ready.at[config.interleave ? oldest++ : --ready.count];

		order = xgrow(order, count, sizeof(*order));
		order[count++] = node->index;
		for (size_t i = 0; i < node->dependents.count; i++)
			if (!--node->dependents.at[i]->unmet)
				nodes_push(&ready, node->dependents.at[i]);
	}
	nodes_clear(&ready);
	return order;
}

static CUresult instantiate(CUgraphExec *out, CUgraph handle, unsigned long long flags)
{
	const struct graph *graph = graph_get(handle);
	struct executable *executable;

	/* The other flags need cuGraphInstantiateWithParams, or a launch from the device. */
	if (!out || !graph ||
	    (flags & ~(CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH |
		       CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY)))
		return CUDA_ERROR_INVALID_VALUE;

	executable = xcalloc(sizeof(*executable) + graph->nodes.count * sizeof(struct step));
	executable->order = running_order(graph);
	executable->count = graph->nodes.count;
	for (size_t i = 0; i < executable->count; i++)
		executable->steps[i] = step_of(graph->nodes.at[i]);
	*out = handle_new(&executable_type, executable);
	counters.instantiations++;
	return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *phGraphExec, CUgraph hGraph,
				     unsigned long long flags)
{
	return CALL(NEED_CONTEXT, instantiate(phGraphExec, hGraph, flags));
}

static CUresult executable_destroy(CUgraphExec handle)
{
	return handle_free(&executable_type, handle) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGraphExecDestroy(CUgraphExec hGraphExec)
{
	return CALL(NEED_CONTEXT, capture_bars_unsafe() ?: executable_destroy(hGraphExec));
}

static CUresult graph_launch(CUgraphExec handle, CUstream stream_handle)
{
	struct executable *executable = executable_get(handle);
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
		queue_push(stream, op_clone(executable->steps[executable->order[i]].op));
	executable->last_launch = queue_end(stream);
	counters.graph_launches++;
	return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec hGraphExec, CUstream hStream)
{
	return CALL(NEED_CONTEXT, graph_launch(hGraphExec, hStream));
}
