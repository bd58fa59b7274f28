// SPDX-License-Identifier: MIT
/* Builds a CUgraph from a struct foreign, and updates the operands of its copies and memsets. */
#include <string.h>

#include "device/cuda/foreign_graph.h"
#include "device/cuda/batch.h"

static CUDA_MEMCPY3D copy_params(const struct foreign_node *node)
{
	const struct foreign_operand *dst = &node->operands[0], *src = &node->operands[1];
	CUDA_MEMCPY3D p = { .WidthInBytes = node->width,
			    .Height = node->height,
			    .Depth = node->depth,
			    .dstPitch = dst->pitch,
			    .dstHeight = dst->rows,
			    .srcPitch = src->pitch,
			    .srcHeight = src->rows };

	MEMCPY_SET(p, dst, dst->wanted.addr, dst->wanted.on_host);
	MEMCPY_SET(p, src, src->wanted.addr, src->wanted.on_host);
	return p;
}

static CUDA_MEMSET_NODE_PARAMS memset_params(const struct foreign_node *node)
{
	return (CUDA_MEMSET_NODE_PARAMS){ .dst = node->operands[0].wanted.addr,
					  .pitch = node->operands[0].pitch,
					  .value = node->value,
					  .elementSize = node->element_size,
					  .width = node->width / node->element_size,
					  .height = node->height };
}

static int add_kernel(struct cuda_device *dev, const struct foreign *foreign,
		      struct foreign_node *node, CUgraphNode *out)
{
	const struct foreign_function *function = &foreign->functions.at[node->function];
	void *extra[] = { CU_LAUNCH_PARAM_BUFFER_POINTER, node->args, CU_LAUNCH_PARAM_BUFFER_SIZE,
			  &node->args_size, CU_LAUNCH_PARAM_END };
	void **each = new_array(function->params.count, sizeof(void *));
	const CUDA_KERNEL_NODE_PARAMS_v2 p = {
		.func = function->function,
		.gridDimX = node->grid[0],
		.gridDimY = node->grid[1],
		.gridDimZ = node->grid[2],
		.blockDimX = node->block[0],
		.blockDimY = node->block[1],
		.blockDimZ = node->block[2],
		.sharedMemBytes = node->shared,
		.kernelParams = node->packed ? NULL : each,
		.extra = node->packed ? extra : NULL,
	};
	int ret;

	if (!each)
		return no_memory();
	for (size_t i = 0; i < function->params.count && !node->packed; i++)
		each[i] = node->args + function->params.at[i].offset;
	ret = cuda_do(dev, GraphAddKernelNode, out, foreign->graph, NULL, 0, &p);
	free(each);
	return ret;
}

static int add_node(struct cuda_device *dev, const struct foreign *foreign,
		    struct foreign_node *node)
{
	CUgraphNode handle = NULL;
	int ret;

	if (node->kind == FOREIGN_KERNEL) {
		ret = add_kernel(dev, foreign, node, &handle);
	} else if (node->kind == FOREIGN_COPY) {
		const CUDA_MEMCPY3D p = copy_params(node);

		ret = cuda_do(dev, GraphAddMemcpyNode, &handle, foreign->graph, NULL, 0, &p,
			      dev->context);
	} else if (node->kind == FOREIGN_MEMSET) {
		const CUDA_MEMSET_NODE_PARAMS p = memset_params(node);

		ret = cuda_do(dev, GraphAddMemsetNode, &handle, foreign->graph, NULL, 0, &p,
			      dev->context);
	} else {
		ret = cuda_do(dev, GraphAddEmptyNode, &handle, foreign->graph, NULL, 0);
	}
	node->handle = handle;
	if (ret || node->kind != FOREIGN_KERNEL)
		return ret;
	return cuda_restore_attributes(dev, &foreign->functions.at[node->function], node);
}

struct sorted_edge {
	const struct foreign_edge *edge;
	size_t to;
};

static int compare_data(const struct sorted_edge *a, const struct sorted_edge *b)
{
	return memcmp(a->edge->data, b->edge->data, EDGE_DATA_SIZE);
}

static int by_data(const void *left, const void *right)
{
	const struct sorted_edge *a = left, *b = right;

	return compare_data(a, b) ?: compare(a->to, b->to) ?: compare(a->edge->from, b->edge->from);
}

static int add_equal_edges(struct cuda_device *dev, const struct foreign *foreign,
			   const struct sorted_edge *edges, size_t count)
{
	CUgraphNode *ends = new_array(2 * count, sizeof(CUgraphNode));
	char *data = new_array(count, EDGE_DATA_SIZE);
	int ret = ends && data ? 0 : no_memory();

	for (size_t i = 0; i < count && !ret; i++) {
		ends[i] = foreign->nodes.at[edges[i].edge->from].handle;
		ends[count + i] = foreign->nodes.at[edges[i].to].handle;
		memcpy(data + i * EDGE_DATA_SIZE, edges[i].edge->data, EDGE_DATA_SIZE);
	}
	if (!ret)
		ret = cuda_do(dev, GraphAddDependencies, foreign->graph, ends, ends + count, data,
			      count);
	free(ends);
	free(data);
	return ret;
}

/*
 * Makes one call for each distinct value of the edge data. A single call would not do, since
 * drivers 580 to 610 apply the first edge's data to every edge of a call. A call per edge would be
 * slow, since a driver may search the graph for a cycle in each call.
 */
static int add_edges(struct cuda_device *dev, const struct foreign *foreign)
{
	const struct foreign_node *nodes = foreign->nodes.at;
	VEC(struct sorted_edge) edges = {};
	int ret = 0;

	for (size_t i = 0; i < foreign->nodes.count; i++)
		for (size_t k = 0; k < nodes[i].after.count && !ret; k++)
			ret = vec_push(&edges, (struct sorted_edge){ &nodes[i].after.at[k], i });
	vec_sort(&edges, by_data);

	for (size_t first = 0, end = 0; first < edges.count && !ret; first = end) {
		while (end < edges.count && !compare_data(&edges.at[first], &edges.at[end]))
			end++;
		ret = add_equal_edges(dev, foreign, edges.at + first, end - first);
	}
	free(edges.at);
	return ret;
}

int cuda_build_graph(struct device *device, struct foreign *foreign)
{
	struct cuda_device *dev = to_cuda(device);
	CUgraph graph;
	int ret = check_foreign_calls(dev) ?: cuda_do(dev, GraphCreate, &graph, 0);

	if (ret)
		return ret;
	foreign->graph = graph;
	foreign->changed = true;
	for (size_t i = 0; i < foreign->nodes.count; i++) {
		ret = add_node(dev, foreign, &foreign->nodes.at[i]);
		if (ret)
			return fail_in(ret, "%s", node_name(foreign, i));
	}
	return add_edges(dev, foreign);
}

static bool operands_changed(const struct foreign_node *node)
{
	for (size_t i = 0; i < foreign_nr_operands(node); i++)
		if (node->operands[i].wanted.addr != node->operands[i].set.addr ||
		    node->operands[i].wanted.generation != node->operands[i].set.generation ||
		    node->operands[i].wanted.on_host != node->operands[i].set.on_host)
			return true;
	return false;
}

static int update_operands(struct cuda_device *dev, struct foreign_node *node)
{
	int ret;

	if (node->kind == FOREIGN_COPY) {
		const CUDA_MEMCPY3D p = copy_params(node);

		ret = cuda_do(dev, GraphMemcpyNodeSetParams, node->handle, &p);
	} else {
		const CUDA_MEMSET_NODE_PARAMS p = memset_params(node);

		ret = cuda_do(dev, GraphMemsetNodeSetParams, node->handle, &p);
	}
	for (size_t i = 0; i < foreign_nr_operands(node) && !ret; i++)
		node->operands[i].set = node->operands[i].wanted;
	return ret;
}

int cuda_foreign_instantiate(struct cuda_device *dev, struct replay *replay)
{
	struct foreign *foreign = replay->foreign;
	/* PyTorch's flags. Without auto-free, a graph that allocates could not run twice. */
	uint64_t flags = CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY |
			 (foreign->allocates ? CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH : 0);
	int ret = 0;

	for (size_t i = 0; i < foreign->nodes.count && !ret; i++) {
		if (!operands_changed(&foreign->nodes.at[i]))
			continue;
		foreign->changed = true;
		ret = update_operands(dev, &foreign->nodes.at[i]);
		if (ret)
			error_prefix("%s", node_name(foreign, i));
	}
	if (!ret && foreign->changed)
		ret = cuda_exec_update(dev, replay, foreign->graph, flags);
	if (!ret)
		foreign->changed = false;
	return ret;
}
