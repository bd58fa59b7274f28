// SPDX-License-Identifier: MIT
/* Builds a struct foreign into a CUgraph, and moves its typed operands. */
#include <string.h>

#include "device/cuda/foreign.h"
#include "device/cuda/program.h"

#define SET_SIDE(p, which, operand)                                                  \
	do {                                                                         \
		if ((operand)->wanted.on_host) {                                     \
			(p).which##MemoryType = CU_MEMORYTYPE_HOST;                  \
			(p).which##Host = (void *)(uintptr_t)(operand)->wanted.addr; \
		} else {                                                             \
			(p).which##MemoryType = CU_MEMORYTYPE_DEVICE;                \
			(p).which##Device = (operand)->wanted.addr;                  \
		}                                                                    \
		(p).which##Pitch = (operand)->pitch;                                 \
		(p).which##Height = (operand)->rows;                                 \
	} while (0)

static CUDA_MEMCPY3D copy_params(const struct foreign_node *node)
{
	CUDA_MEMCPY3D p = { .WidthInBytes = node->width,
			    .Height = node->height,
			    .Depth = node->depth };

	SET_SIDE(p, dst, &node->operands[0]);
	SET_SIDE(p, src, &node->operands[1]);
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
	return attributes_restore(dev, &foreign->functions.at[node->function], node);
}

struct edge {
	const struct foreign_edge *edge;
	size_t to;
};

static int compare_data(const struct edge *a, const struct edge *b)
{
	return memcmp(a->edge->data, b->edge->data, EDGE_DATA_SIZE);
}

static int by_data(const void *left, const void *right)
{
	const struct edge *a = left, *b = right;

	return compare_data(a, b) ?: compare(a->to, b->to) ?: compare(a->edge->from, b->edge->from);
}

static int add_equal_edges(struct cuda_device *dev, const struct foreign *foreign,
			   const struct edge *edges, size_t count)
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
 * One call for each distinct value of the edge data. Drivers 580 to 610 give every edge of a call
 * the first one's data, and a driver may search the graph for a cycle in each call.
 */
static int add_edges(struct cuda_device *dev, const struct foreign *foreign)
{
	const struct foreign_node *nodes = foreign->nodes.at;
	VEC(struct edge) edges = {};
	int ret = 0;

	for (size_t i = 0; i < foreign->nodes.count; i++)
		for (size_t k = 0; k < nodes[i].after.count && !ret; k++)
			ret = vec_push(&edges, (struct edge){ &nodes[i].after.at[k], i });
	if (edges.count)
		qsort(edges.at, edges.count, sizeof(*edges.at), by_data);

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
	int ret = check_inspectable(dev) ?: cuda_do(dev, GraphCreate, &graph, 0);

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

void cuda_drop_graph(struct device *device, void *graph)
{
	cuda_release(to_cuda(device), GraphDestroy, graph);
}

static bool has_moved(const struct foreign_node *node)
{
	for (size_t i = 0; i < foreign_nr_operands(node); i++)
		if (node->operands[i].wanted.addr != node->operands[i].set.addr ||
		    node->operands[i].wanted.tenant != node->operands[i].set.tenant ||
		    node->operands[i].wanted.on_host != node->operands[i].set.on_host)
			return true;
	return false;
}

static int move(struct cuda_device *dev, struct foreign_node *node)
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

int foreign_instantiate(struct cuda_device *dev, struct replay *replay)
{
	struct foreign *foreign = replay->foreign;
	/* As PyTorch does. The second only matters to a graph that could not run twice without. */
	uint64_t flags = CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY |
			 (foreign->allocates ? CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH : 0);
	int ret = 0;

	for (size_t i = 0; i < foreign->nodes.count && !ret; i++) {
		if (!has_moved(&foreign->nodes.at[i]))
			continue;
		foreign->changed = true;
		ret = move(dev, &foreign->nodes.at[i]);
		if (ret)
			error_prefix("%s", node_name(foreign, i));
	}
	if (!ret && foreign->changed)
		ret = executable_make(dev, replay, foreign->graph, flags);
	if (!ret)
		foreign->changed = false;
	return ret;
}
