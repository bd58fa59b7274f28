// SPDX-License-Identifier: MIT
/* The nodes of the application's own graph: during its capture, and in gmm's clone of it. */
#include "device/cuda/foreign.h"

struct pair {
	CUgraphNode cloned, original;
};

int cuda_capture_position(struct device *device, void *native, void *const **nodes, size_t *count)
{
	struct cuda_device *dev = to_cuda(device);
	CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
	const CUgraphNode *found = NULL;
	const void *data; /* without it, the driver refuses to describe an edge that has any */
	int ret = check_inspectable(dev);

	if (!ret)
		ret = cuda_do(dev, StreamGetCaptureInfo, native, &status, NULL, NULL, &found, &data,
			      count);
	if (!ret && status != CU_STREAM_CAPTURE_STATUS_ACTIVE)
		ret = fail(-ENOENT, "the stream is not being captured");
	if (!ret)
		*nodes = (void *const *)found;
	return ret;
}

static int by_clone(const void *a, const void *b)
{
	return compare((uintptr_t)((const struct pair *)a)->cloned,
		       (uintptr_t)((const struct pair *)b)->cloned);
}

static int pair_up(struct cuda_device *dev, CUgraph graph, const struct foreign *foreign,
		   struct pair *pairs, size_t count)
{
	CUgraphNode *nodes = new_array(count, sizeof(CUgraphNode));
	int ret =
		nodes ? cuda_do(dev, GraphGetNodes, graph, nodes, &(size_t){ count }) : no_memory();

	for (size_t i = 0; i < count && !ret; i++) {
		pairs[i] = (struct pair){ nodes[i], nodes[i] };
		if (!foreign->borrowed)
			ret = cuda_do(dev, GraphNodeFindInClone, &pairs[i].cloned, nodes[i],
				      foreign->graph);
	}
	free(nodes);
	return ret;
}

int cuda_find_originals(struct device *device, void *graph, struct foreign *foreign)
{
	struct cuda_device *dev = to_cuda(device);
	struct pair *pairs;
	size_t count = 0;
	int ret = cuda_do(dev, GraphGetNodes, graph, NULL, &count);

	if (ret || !count)
		return ret;
	pairs = new_array(count, sizeof(*pairs));
	ret = pairs ? pair_up(dev, graph, foreign, pairs, count) : no_memory();
	if (!ret)
		qsort(pairs, count, sizeof(*pairs), by_clone);
	for (size_t i = 0; i < foreign->nodes.count && !ret; i++) {
		struct foreign_node *node = &foreign->nodes.at[i];
		const struct pair *pair = bsearch(&(struct pair){ node->handle }, pairs, count,
						  sizeof(*pairs), by_clone);

		node->original = pair ? pair->original : NULL;
	}
	free(pairs);
	return ret;
}
