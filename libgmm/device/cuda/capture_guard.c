// SPDX-License-Identifier: MIT
/*
 * Detects work that the application queues directly on a CUstream during a gmm capture. The guard
 * is a CUDA capture to which gmm adds nothing, so every node in it is the application's.
 */
#include "device/cuda/driver.h"

/* How many of those nodes are searched for a kernel to name in the message. */
#define MAX_SEARCHED 16

int cuda_guard_capture(struct cuda_device *dev, CUstream stream)
{
	if (!stream || stream == CU_STREAM_LEGACY)
		return fail(-EOPNOTSUPP,
			    "CUDA cannot capture the legacy default stream; capture on "
			    "another, and launch the graph on this one");
	return cuda_do(dev, StreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_RELAXED);
}

static const char *kernel_name(struct cuda_device *dev, CUgraphNode node)
{
	CUDA_KERNEL_NODE_PARAMS_v2 params = {};
	const char *name = NULL;

	if (!dev->cu.FuncGetName || cuda_call(dev, GraphKernelNodeGetParams, node, &params) ||
	    !params.func || cuda_call(dev, FuncGetName, &name, params.func))
		return NULL;
	return name;
}

static const char *type_name(CUgraphNodeType type)
{
	switch (type) {
	case CU_GRAPH_NODE_TYPE_KERNEL:
		return "a kernel";
	case CU_GRAPH_NODE_TYPE_MEMCPY:
		return "a copy";
	case CU_GRAPH_NODE_TYPE_MEMSET:
		return "a memset";
	case CU_GRAPH_NODE_TYPE_HOST:
		return "a host function";
	case CU_GRAPH_NODE_TYPE_MEM_ALLOC:
		return "an allocation";
	default:
		return "work";
	}
}

static int check_empty(struct cuda_device *dev, CUgraph graph)
{
	CUgraphNodeType type = CU_GRAPH_NODE_TYPE_EMPTY;
	CUgraphNode nodes[MAX_SEARCHED];
	const char *name = NULL;
	size_t count = MAX_SEARCHED;
	int ret = cuda_do(dev, GraphGetNodes, graph, nodes, &count);

	if (ret || !count)
		return ret;
	for (size_t i = 0; i < count && !name; i++)
		if (!cuda_call(dev, GraphNodeGetType, nodes[i], &type) &&
		    type == CU_GRAPH_NODE_TYPE_KERNEL)
			name = kernel_name(dev, nodes[i]);

	if (name)
		error_set("kernel \"%.200s\"", name);
	else
		error_set("%s", type_name(type));
	error_append(" was put on the CUstream directly, so gmm cannot check its pointers, and it "
		     "has not run; queue it outside the capture, or through gmm_launch()");
	return -EOPNOTSUPP;
}

int cuda_unguard_capture(struct cuda_device *dev, CUstream stream)
{
	CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
	CUgraph graph = NULL;
	int ret = cuda_do(dev, StreamEndCapture, stream, &graph);

	/* A guard that stayed in place would leave the stream unusable, so try again. */
	if (ret && !cuda_call(dev, StreamIsCapturing, stream, &status) && status)
		ret = cuda_do(dev, StreamEndCapture, stream, &graph);
	if (ret)
		return fail_in(ret, "other code has disturbed the CUstream during the capture");
	ret = check_empty(dev, graph);
	cuda_release(dev, GraphDestroy, graph);
	return ret;
}
