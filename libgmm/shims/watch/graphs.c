// SPDX-License-Identifier: MIT
/* The calls on executable graphs. The driver cannot list their copies, so those are noted here. */
#include <pthread.h>

#include "core/span.h"
#include "core/thread.h"
#include "core/vec.h"
#include "watch.h"

struct node_range {
	CUgraphNode node; /* for one in a child graph, the outermost child node */
	struct host_range range;
	bool disabled;
};

typedef VEC(struct node_range) node_ranges;

struct executable {
	struct span key; /* starts at its handle */
	node_ranges ranges;
	bool updated; /* so its nodes are not the original graph's, which calls name */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* taken before the pins' */
static struct span *executables;

static void reset_child(void)
{
	executables = NULL;
	pthread_mutex_init(&lock, NULL);
}

static void __attribute__((constructor)) handle_forks(void)
{
	pthread_atfork(NULL, NULL, reset_child);
}

static bool add_copy(node_ranges *found, CUgraphNode node, const CUDA_MEMCPY3D *copy)
{
	struct host_range ranges[2];

	copy_ranges(copy, ranges);
	return !vec_push(found, (struct node_range){ node, ranges[0] }) &&
	       !vec_push(found, (struct node_range){ node, ranges[1] });
}

static bool add_graph(node_ranges *found, CUgraphNode outer, CUgraph graph)
{
	CUgraphNode *nodes;
	size_t count;
	bool ok;

	if (DRIVER(cuGraphGetNodes, graph, NULL, &count))
		return false;
	nodes = new_array(count, sizeof(CUgraphNode));
	ok = nodes && (!count || !DRIVER(cuGraphGetNodes, graph, nodes, &count));
	for (size_t i = 0; ok && i < count; i++) {
		CUgraphNodeType type;
		CUDA_MEMCPY3D copy;
		CUgraph child;

		ok = !DRIVER(cuGraphNodeGetType, nodes[i], &type);
		if (ok && type == CU_GRAPH_NODE_TYPE_MEMCPY)
			ok = !DRIVER(cuGraphMemcpyNodeGetParams, nodes[i], &copy) &&
			     add_copy(found, outer ?: nodes[i], &copy);
		else if (ok && type == CU_GRAPH_NODE_TYPE_GRAPH)
			ok = !DRIVER(cuGraphChildGraphNodeGetGraph, nodes[i], &child) &&
			     add_graph(found, outer ?: nodes[i], child);
	}
	free(nodes);
	return ok;
}

static void warn_unless(bool ok)
{
	if (!ok)
		report_warning("some copies in a graph could not be followed, and are not checked");
}

/* Caller holds the lock. */
static struct executable *find(CUgraphExec handle)
{
	struct span *key = span_find(executables, NULL, (uintptr_t)handle, (uintptr_t)handle + 1);

	return key ? container_of(key, struct executable, key) : NULL;
}

/* Caller holds the lock. */
static struct executable *take(CUgraphExec handle)
{
	struct executable *executable = find(handle);

	if (executable)
		span_remove(&executables, &executable->key);
	return executable;
}

static void destroy(struct executable *executable)
{
	if (executable)
		free(executable->ranges.at);
	free(executable);
}

static CUresult built(CUresult result, const CUgraphExec *handle, CUgraph graph, bool updated)
{
	struct executable *executable;

	if (result)
		return result;
	executable = calloc(1, sizeof(*executable));
	warn_unless(executable && add_graph(&executable->ranges, NULL, graph));
	pthread_mutex_lock(&lock);
	destroy(take(*handle));
	if (executable) {
		executable->key = (struct span){ (uintptr_t)*handle, (uintptr_t)*handle + 1 };
		executable->updated = updated;
		span_insert(&executables, &executable->key);
	}
	pthread_mutex_unlock(&lock);
	return result;
}

/* Returns NULL if it is unknown. Caller holds the lock. */
static node_ranges *ranges_to_change(CUgraphExec handle)
{
	struct executable *executable = find(handle);

	if (executable && executable->updated) {
		warn_unless(!executable->ranges.count);
		executable->ranges.count = 0;
		executable->updated = false;
	}
	return executable ? &executable->ranges : NULL;
}

/* The node has become @copy or else @child. */
static CUresult changed(CUresult result, CUgraphExec handle, CUgraphNode node,
			const CUDA_MEMCPY3D *copy, CUgraph child)
{
	node_ranges fresh = {}, *ranges;
	bool disabled = false;
	size_t kept = 0;

	if (result)
		return result;
	warn_unless(copy ? add_copy(&fresh, node, copy) : add_graph(&fresh, node, child));
	pthread_mutex_lock(&lock);
	ranges = ranges_to_change(handle);
	for (size_t i = 0; ranges && i < ranges->count; i++) {
		if (ranges->at[i].node == node)
			disabled = ranges->at[i].disabled;
		else
			ranges->at[kept++] = ranges->at[i];
	}
	if (ranges)
		ranges->count = kept;
	for (size_t i = 0; ranges && i < fresh.count; i++)
		warn_unless(!vec_push(ranges,
				      (struct node_range){ node, fresh.at[i].range, disabled }));
	pthread_mutex_unlock(&lock);
	free(fresh.at);
	return result;
}

static CUresult
on_instantiate(CUresult (*next)(CUgraphExec *, CUgraph, CUgraphNode *, char *, size_t),
	       CUgraphExec *out, CUgraph graph, CUgraphNode *bad, char *log, size_t size)
{
	return built(next(out, graph, bad, log, size), out, graph, false);
}

static CUresult on_with_flags(typeof(cuGraphInstantiateWithFlags) *next, CUgraphExec *out,
			      CUgraph graph, unsigned long long flags)
{
	return built(next(out, graph, flags), out, graph, false);
}

static CUresult on_with_params(typeof(cuGraphInstantiateWithParams) *next, CUgraphExec *out,
			       CUgraph graph, CUDA_GRAPH_INSTANTIATE_PARAMS *params)
{
	return built(next(out, graph, params), out, graph, false);
}

static CUresult on_old_update(CUresult (*next)(CUgraphExec, CUgraph, CUgraphNode *, void *),
			      CUgraphExec handle, CUgraph graph, CUgraphNode *bad, void *why)
{
	return built(next(handle, graph, bad, why), &handle, graph, true);
}

static CUresult on_update(typeof(cuGraphExecUpdate) *next, CUgraphExec handle, CUgraph graph,
			  CUgraphExecUpdateResultInfo *why)
{
	return built(next(handle, graph, why), &handle, graph, true);
}

static CUresult on_set_copy(typeof(cuGraphExecMemcpyNodeSetParams) *next, CUgraphExec handle,
			    CUgraphNode node, const CUDA_MEMCPY3D *copy, CUcontext context)
{
	return changed(next(handle, node, copy, context), handle, node, copy, NULL);
}

static CUresult on_set_child(typeof(cuGraphExecChildGraphNodeSetParams) *next, CUgraphExec handle,
			     CUgraphNode node, CUgraph child)
{
	return changed(next(handle, node, child), handle, node, NULL, child);
}

static CUresult on_set_node(CUresult (*next)(CUgraphExec, CUgraphNode, void *), CUgraphExec handle,
			    CUgraphNode node, void *opaque)
{
	CUresult result = next(handle, node, opaque);
#if CUDA_VERSION >= 12020
	const CUgraphNodeParams *params = opaque;

	if (!result && params->type == CU_GRAPH_NODE_TYPE_MEMCPY)
		return changed(result, handle, node, &params->memcpy.copyParams, NULL);
	if (!result && params->type == CU_GRAPH_NODE_TYPE_GRAPH)
		return changed(result, handle, node, NULL, params->graph.graph);
#endif
	return result;
}

static CUresult on_set_enabled(typeof(cuGraphNodeSetEnabled) *next, CUgraphExec handle,
			       CUgraphNode node, unsigned int enabled)
{
	CUresult result = next(handle, node, enabled);
	node_ranges *ranges;

	pthread_mutex_lock(&lock);
	ranges = result ? NULL : ranges_to_change(handle);
	for (size_t i = 0; ranges && i < ranges->count; i++)
		if (ranges->at[i].node == node)
			ranges->at[i].disabled = !enabled;
	pthread_mutex_unlock(&lock);
	return result;
}

/* It is forgotten first, since afterwards another thread may get the same handle. */
static CUresult on_destroy(typeof(cuGraphExecDestroy) *next, CUgraphExec handle)
{
	struct executable *executable = with_lock(&lock, take(handle));
	CUresult result = next(handle);

	if (result && executable)
		(void)with_lock(&lock, (span_insert(&executables, &executable->key), 0));
	else
		destroy(executable);
	return result;
}

/* It works on a copy, since a repair must not wait under the lock. */
static noinline bool allow_launch(CUgraphExec handle, CUstream stream)
{
	const struct pin_use use = { "cuGraphLaunch", &stream, true };
	const struct executable *executable;
	VEC(struct host_range) ranges = {};
	bool allowed = true, complete = true;

	pthread_mutex_lock(&lock);
	executable = find(handle);
	for (size_t i = 0; executable && complete && i < executable->ranges.count; i++)
		complete = executable->ranges.at[i].disabled ||
			   !vec_push(&ranges, executable->ranges.at[i].range);
	pthread_mutex_unlock(&lock);
	warn_unless(complete);
	for (size_t i = 0; allowed && i < ranges.count; i++)
		allowed = pins_allow_use(&use, ranges.at[i].addr, ranges.at[i].size);
	free(ranges.at);
	return allowed;
}

static CUresult on_launch(typeof(cuGraphLaunch) *next, CUgraphExec handle, CUstream stream)
{
	return likely(pins_are_valid()) || allow_launch(handle, stream) ? next(handle, stream) :
									  WATCH_REFUSED;
}

/* clang-format off */
#define CALLS(X) \
	X(GraphInstantiate, 10000, on_instantiate, (out, graph, bad, log, size), \
	  CUgraphExec *out, CUgraph graph, CUgraphNode *bad, char *log, size_t size) \
	X(GraphInstantiate_v2, 11000, on_instantiate, (out, graph, bad, log, size), \
	  CUgraphExec *out, CUgraph graph, CUgraphNode *bad, char *log, size_t size) \
	X(GraphInstantiateWithFlags, 11040, on_with_flags, (out, graph, flags), \
	  CUgraphExec *out, CUgraph graph, unsigned long long flags) \
	X(GraphInstantiateWithParams, 12000, on_with_params, (out, graph, params), \
	  CUgraphExec *out, CUgraph graph, CUDA_GRAPH_INSTANTIATE_PARAMS *params) \
	X(GraphInstantiateWithParams_ptsz, 0, on_with_params, (out, graph, params), \
	  CUgraphExec *out, CUgraph graph, CUDA_GRAPH_INSTANTIATE_PARAMS *params) \
	X(GraphExecUpdate, 10020, on_old_update, (handle, graph, bad, why), \
	  CUgraphExec handle, CUgraph graph, CUgraphNode *bad, void *why) \
	X(GraphExecUpdate_v2, 12000, on_update, (handle, graph, why), \
	  CUgraphExec handle, CUgraph graph, CUgraphExecUpdateResultInfo *why) \
	X(GraphExecMemcpyNodeSetParams, 10020, on_set_copy, (handle, node, copy, context), \
	  CUgraphExec handle, CUgraphNode node, const CUDA_MEMCPY3D *copy, CUcontext context) \
	X(GraphExecChildGraphNodeSetParams, 11010, on_set_child, (handle, node, child), \
	  CUgraphExec handle, CUgraphNode node, CUgraph child) \
	X(GraphExecNodeSetParams, 12020, on_set_node, (handle, node, params), \
	  CUgraphExec handle, CUgraphNode node, void *params) \
	X(GraphNodeSetEnabled, 11060, on_set_enabled, (handle, node, enabled), \
	  CUgraphExec handle, CUgraphNode node, unsigned int enabled) \
	X(GraphExecDestroy, 10000, on_destroy, (handle), CUgraphExec handle) \
	X(GraphLaunch, 10000, on_launch, (handle, stream), CUgraphExec handle, CUstream stream) \
	X(GraphLaunch_ptsz, 0, on_launch, (handle, stream), CUgraphExec handle, CUstream stream)
/* clang-format on */

INTERCEPT_TABLE(graph_calls, CALLS);
