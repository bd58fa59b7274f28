// SPDX-License-Identifier: GPL-2.0
/* Adding nodes to a graph. */
#include <stdlib.h>

#include "graph.h"

/* The address reported for allocation nodes. No memory is ever mapped there. */
#define GRAPH_MEMORY 0xa00000000ULL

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

/* Takes ownership of @op, even on failure. */
static CUresult add_node(CUgraphNode *out, CUgraph handle, const CUgraphNode *handles, size_t count,
			 struct op *op)
{
	struct graph *graph = graph_get(handle);
	struct node *node;

	if (!out || !graph || !dependencies_valid(graph, handles, count) || copy_check_node(op)) {
		free(op);
		return CUDA_ERROR_INVALID_VALUE;
	}
	node = node_new(graph, op);
	for (size_t i = 0; i < count; i++)
		node_depend(node, node_get(handles[i]), (CUgraphEdgeData){});
	*out = node->handle;
	return CUDA_SUCCESS;
}

CUresult cuGraphAddKernelNode(CUgraphNode *phGraphNode, CUgraph hGraph,
			      const CUgraphNode *dependencies, size_t numDependencies,
			      const CUDA_KERNEL_NODE_PARAMS *nodeParams)
{
	struct op *op;

	return CALL(NEED_CONTEXT,
		    launch_from_params(nodeParams, &default_attributes, &op) ?:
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

/* An empty node is a wait for the zero point, which is always complete. */
CUresult cuGraphAddEmptyNode(CUgraphNode *phGraphNode, CUgraph hGraph,
			     const CUgraphNode *dependencies, size_t numDependencies)
{
	return CALL(NEED_CONTEXT, add_node(phGraphNode, hGraph, dependencies, numDependencies,
					   op_new(&(struct op){ .kind = OP_WAIT }, 0)));
}

static CUresult add_child(CUgraphNode *out, CUgraph handle, const CUgraphNode *handles,
			  size_t count, const struct graph *child)
{
	CUresult result;

	if (!child || child == graph_get(handle))
		return CUDA_ERROR_INVALID_VALUE;
	if (graph_allocates(child))
		return CUDA_ERROR_NOT_SUPPORTED;
	result = add_node(out, handle, handles, count, op_marker(CU_GRAPH_NODE_TYPE_GRAPH, NULL));
	if (!result)
		node_set_child(node_get(*out), child);
	return result;
}

CUresult cuGraphAddChildGraphNode(CUgraphNode *phGraphNode, CUgraph hGraph,
				  const CUgraphNode *dependencies, size_t numDependencies,
				  CUgraph childGraph)
{
	return CALL(NEED_CONTEXT, add_child(phGraphNode, hGraph, dependencies, numDependencies,
					    graph_get(childGraph)));
}

static CUresult add_event(CUgraphNode *out, CUgraph handle, const CUgraphNode *handles,
			  size_t count, CUgraphNodeType type, CUevent event)
{
	if (!event_exists(event))
		return CUDA_ERROR_INVALID_VALUE;
	return add_node(out, handle, handles, count, op_marker(type, event));
}

CUresult cuGraphAddEventRecordNode(CUgraphNode *phGraphNode, CUgraph hGraph,
				   const CUgraphNode *dependencies, size_t numDependencies,
				   CUevent event)
{
	return CALL(NEED_CONTEXT, add_event(phGraphNode, hGraph, dependencies, numDependencies,
					    CU_GRAPH_NODE_TYPE_EVENT_RECORD, event));
}

CUresult cuGraphAddEventWaitNode(CUgraphNode *phGraphNode, CUgraph hGraph,
				 const CUgraphNode *dependencies, size_t numDependencies,
				 CUevent event)
{
	return CALL(NEED_CONTEXT, add_event(phGraphNode, hGraph, dependencies, numDependencies,
					    CU_GRAPH_NODE_TYPE_WAIT_EVENT, event));
}

static uintptr_t graph_memory_end = GRAPH_MEMORY;

static CUresult choose_address(CUDA_MEM_ALLOC_NODE_PARAMS *params)
{
	if (!params || !params->bytesize || params->bytesize > config.memory ||
	    params->poolProps.allocType != CU_MEM_ALLOCATION_TYPE_PINNED ||
	    params->poolProps.location.type != CU_MEM_LOCATION_TYPE_DEVICE ||
	    device_check(params->poolProps.location.id))
		return CUDA_ERROR_INVALID_VALUE;
	params->dptr = graph_memory_end;
	graph_memory_end += align_up(params->bytesize, config.granule);
	return CUDA_SUCCESS;
}

CUresult cuGraphAddMemAllocNode(CUgraphNode *phGraphNode, CUgraph hGraph,
				const CUgraphNode *dependencies, size_t numDependencies,
				CUDA_MEM_ALLOC_NODE_PARAMS *nodeParams)
{
	return CALL(NEED_CONTEXT,
		    choose_address(nodeParams) ?:
			    add_node(phGraphNode, hGraph, dependencies, numDependencies,
				     op_marker(CU_GRAPH_NODE_TYPE_MEM_ALLOC, NULL)));
}

static CUresult add_free(CUgraphNode *out, CUgraph handle, const CUgraphNode *handles, size_t count,
			 CUdeviceptr address)
{
	if (address < GRAPH_MEMORY || address >= graph_memory_end)
		return CUDA_ERROR_INVALID_VALUE;
	return add_node(out, handle, handles, count, op_marker(CU_GRAPH_NODE_TYPE_MEM_FREE, NULL));
}

CUresult cuGraphAddMemFreeNode(CUgraphNode *phGraphNode, CUgraph hGraph,
			       const CUgraphNode *dependencies, size_t numDependencies,
			       CUdeviceptr dptr)
{
	return CALL(NEED_CONTEXT,
		    add_free(phGraphNode, hGraph, dependencies, numDependencies, dptr));
}
