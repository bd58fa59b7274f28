// SPDX-License-Identifier: GPL-2.0
/* Reading a graph back: its nodes, their types, and what a kernel node holds. */
#include <stdlib.h>
#include <string.h>

#include "graph.h"

/* A kernel's arguments as the kernel lays them out, and both ways of pointing at them. */
struct arguments {
	void *each[2];
	void *extra[5];
	size_t size;
	_Alignas(max_align_t) char bytes[];
};

/* Sattolo's shuffle, which leaves no node in its place. The seed is fixed, so runs repeat. */
static struct nodes shuffled(const struct nodes *nodes)
{
	unsigned short seed[3] = { 1, 2, 3 };
	struct nodes all = {};

	for (size_t i = 0; i < nodes->count; i++) {
		size_t other = i ? (size_t)nrand48(seed) % i : 0;

		nodes_push(&all, nodes->at[i]);
		all.at[i] = all.at[other];
		all.at[other] = nodes->at[i];
	}
	return all;
}

static CUresult get_nodes(const struct graph *graph, CUgraphNode *out, size_t *count)
{
	struct nodes all;

	if (!graph || !count)
		return CUDA_ERROR_INVALID_VALUE;
	if (!out)
		return PUT(count, graph->nodes.count);

	all = shuffled(&graph->nodes);
	for (size_t i = 0; i < *count; i++)
		out[i] = i < all.count ? all.at[i]->handle : NULL;
	if (*count > all.count)
		*count = all.count;
	nodes_clear(&all);
	return CUDA_SUCCESS;
}

CUresult cuGraphGetNodes(CUgraph hGraph, CUgraphNode *nodes, size_t *numNodes)
{
	return CALL(NEED_CONTEXT, get_nodes(graph_get(hGraph), nodes, numNodes));
}

static CUresult get_type(const struct node *node, CUgraphNodeType *out)
{
	return node ? PUT(out, op_node_type(node->op)) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGraphNodeGetType(CUgraphNode hNode, CUgraphNodeType *type)
{
	return CALL(NEED_CONTEXT, get_type(node_get(hNode), type));
}

static struct arguments *arguments_new(const struct op *op)
{
	const struct param *params = function_get(op->launch.function)->params;
	size_t size = params[1].offset + params[1].size;
	struct arguments *made = xcalloc(sizeof(*made) + size);

	*made = (struct arguments){
		.each = { made->bytes + params[0].offset, made->bytes + params[1].offset },
		.extra = { CU_LAUNCH_PARAM_BUFFER_POINTER, made->bytes, CU_LAUNCH_PARAM_BUFFER_SIZE,
			   &made->size, CU_LAUNCH_PARAM_END },
		.size = size,
	};
	memset(made->bytes, JUNK, size);
	memcpy(made->each[0], &op->launch.count, params[0].size);
	memcpy(made->each[1], op->args, params[1].size);
	return made;
}

static CUresult get_kernel_params(struct node *node, CUDA_KERNEL_NODE_PARAMS *out)
{
	const struct launch *launch;

	if (!node || !out || node->op->kind != OP_LAUNCH)
		return CUDA_ERROR_INVALID_VALUE;
	op_need_module(node->op);
	if (!node->arguments)
		node->arguments = arguments_new(node->op);

	launch = &node->op->launch;
	*out = (CUDA_KERNEL_NODE_PARAMS){
		.func = launch->function,
		.gridDimX = launch->grid.x,
		.gridDimY = launch->grid.y,
		.gridDimZ = launch->grid.z,
		.blockDimX = launch->block.x,
		.blockDimY = launch->block.y,
		.blockDimZ = launch->block.z,
		.sharedMemBytes = launch->shared_bytes,
		.kernelParams = launch->packed ? NULL : node->arguments->each,
		.extra = launch->packed ? node->arguments->extra : NULL,
		.ctx = launch->context,
	};
	return CUDA_SUCCESS;
}

CUresult cuGraphKernelNodeGetParams(CUgraphNode hNode, CUDA_KERNEL_NODE_PARAMS *nodeParams)
{
	return CALL(NEED_CONTEXT, get_kernel_params(node_get(hNode), nodeParams));
}
