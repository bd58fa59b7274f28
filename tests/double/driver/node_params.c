// SPDX-License-Identifier: GPL-2.0
/* Getting and setting the parameters of kernel, copy and memset nodes. */
#include <stdlib.h>
#include <string.h>

#include "graph.h"

/* The "extra" and "kernelParams" forms of a kernel's arguments. Both point into the node's op. */
struct arguments {
	void *extra[5];
	size_t size;
	void *each[];
};

static struct node *node_of_type(CUgraphNode handle, CUgraphNodeType type)
{
	struct node *node = node_get(handle);

	if (!node || op_node_type(node->op) != type)
		return NULL;
	op_need_module(node->op);
	return node;
}

static struct node *kernel_node(CUgraphNode handle)
{
	return node_of_type(handle, CU_GRAPH_NODE_TYPE_KERNEL);
}

/* Takes ownership of @op, even on failure. Zeroes and frees the arguments that a query returned. */
static CUresult replace(struct node *node, struct op *op)
{
	if (copy_check_node(op)) {
		free(op);
		return CUDA_ERROR_INVALID_VALUE;
	}
	explicit_bzero(node->op->args, node->op->words * sizeof(*op->args));
	free(node->op);
	free(node->arguments);
	node->op = op;
	node->arguments = NULL;
	return CUDA_SUCCESS;
}

static struct arguments *arguments_new(struct op *op)
{
	const struct kernel *kernel = op->launch.function->kernel;
	struct arguments *made = xcalloc(sizeof(*made) + kernel->param_count * sizeof(void *));

	*made = (struct arguments){
		.extra = { CU_LAUNCH_PARAM_BUFFER_POINTER, op->args, CU_LAUNCH_PARAM_BUFFER_SIZE,
			   &made->size, CU_LAUNCH_PARAM_END },
		.size = kernel_args_size(kernel),
	};
	for (size_t i = 0; i < kernel->param_count; i++)
		made->each[i] = (char *)op->args + kernel->params[i].offset;
	return made;
}

static CUresult get_kernel_params(struct node *node, CUDA_KERNEL_NODE_PARAMS *out)
{
	const struct launch *launch;

	if (!node || !out)
		return CUDA_ERROR_INVALID_VALUE;
	if (!node->arguments)
		node->arguments = arguments_new(node->op);

	launch = &node->op->launch;
	*out = (CUDA_KERNEL_NODE_PARAMS){
		.func = config.nodes_resolve_kernels ? launch->function->handle : launch->func,
		.gridDimX = launch->grid.x,
		.gridDimY = launch->grid.y,
		.gridDimZ = launch->grid.z,
		.blockDimX = launch->block.x,
		.blockDimY = launch->block.y,
		.blockDimZ = launch->block.z,
		.sharedMemBytes = launch->shared_bytes,
		.kernelParams = launch->packed ? NULL : node->arguments->each,
		.extra = launch->packed ? node->arguments->extra : NULL,
		.kern = launch->func == launch->function->handle ? NULL :
								   launch->function->kernel->handle,
		.ctx = launch->context,
	};
	return CUDA_SUCCESS;
}

CUresult cuGraphKernelNodeGetParams(CUgraphNode hNode, CUDA_KERNEL_NODE_PARAMS *nodeParams)
{
	return CALL(NEED_CONTEXT, get_kernel_params(kernel_node(hNode), nodeParams));
}

static CUresult set_kernel_params(struct node *node, const CUDA_KERNEL_NODE_PARAMS *params)
{
	struct op *op;

	if (!node)
		return CUDA_ERROR_INVALID_VALUE;
	return launch_from_params(params, &node->op->launch.attributes, &op) ?: replace(node, op);
}

CUresult cuGraphKernelNodeSetParams(CUgraphNode hNode, const CUDA_KERNEL_NODE_PARAMS *nodeParams)
{
	return CALL(NEED_CONTEXT, set_kernel_params(kernel_node(hNode), nodeParams));
}

static CUresult get_attribute(const struct node *node, CUkernelNodeAttrID id,
			      CUkernelNodeAttrValue *out)
{
	return node ? attribute_get(&node->op->launch, id, out) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGraphKernelNodeGetAttribute(CUgraphNode hNode, CUkernelNodeAttrID attr,
				       CUkernelNodeAttrValue *value_out)
{
	return CALL(NEED_CONTEXT, get_attribute(kernel_node(hNode), attr, value_out));
}

static CUresult set_attribute(struct node *node, CUkernelNodeAttrID id,
			      const CUkernelNodeAttrValue *value)
{
	struct launch next;
	CUresult result;

	if (!node)
		return CUDA_ERROR_INVALID_VALUE;
	next = node->op->launch;
	result = attribute_set(&next, id, value) ?: attributes_check(&next);
	if (!result)
		node->op->launch = next;
	return result;
}

CUresult cuGraphKernelNodeSetAttribute(CUgraphNode hNode, CUkernelNodeAttrID attr,
				       const CUkernelNodeAttrValue *value)
{
	return CALL(NEED_CONTEXT, set_attribute(kernel_node(hNode), attr, value));
}

static void *host_base(const struct operand *operand)
{
	return operand->type == CU_MEMORYTYPE_HOST ? (void *)operand->layout.base : NULL;
}

static CUdeviceptr device_base(const struct operand *operand)
{
	return operand->type == CU_MEMORYTYPE_HOST ? 0 : operand->layout.base;
}

static CUDA_MEMCPY3D copy_params(const struct copy *copy)
{
	const struct operand *to = &copy->to, *from = &copy->from;

	return (CUDA_MEMCPY3D){
		.srcXInBytes = from->layout.x,
		.srcY = from->layout.y,
		.srcZ = from->layout.z,
		.srcMemoryType = from->type,
		.srcHost = host_base(from),
		.srcDevice = device_base(from),
		.srcPitch = from->layout.pitch,
		.srcHeight = from->layout.rows,
		.dstXInBytes = to->layout.x,
		.dstY = to->layout.y,
		.dstZ = to->layout.z,
		.dstMemoryType = to->type,
		.dstHost = host_base(to),
		.dstDevice = device_base(to),
		.dstPitch = to->layout.pitch,
		.dstHeight = to->layout.rows,
		.WidthInBytes = copy->shape.width,
		.Height = copy->shape.height,
		.Depth = copy->shape.depth,
	};
}

static CUDA_MEMSET_NODE_PARAMS fill_params(const struct copy *copy)
{
	return (CUDA_MEMSET_NODE_PARAMS){
		.dst = copy->to.address,
		.pitch = copy->to.layout.pitch,
		.value = (uint32_t)copy->from.address >> (32 - 8 * copy->element),
		.elementSize = copy->element,
		.width = copy->shape.width / copy->element,
		.height = copy->shape.height,
	};
}

static CUresult set_copy(struct node *node, const CUDA_MEMCPY3D *params)
{
	struct op *op;

	return copy_from_params(params, context_current(), &op) ?: replace(node, op);
}

static CUresult set_fill(struct node *node, const CUDA_MEMSET_NODE_PARAMS *params)
{
	struct op *op;

	return fill_from_params(params, context_current(), &op) ?: replace(node, op);
}

static CUresult find(CUgraphNode handle, CUgraphNodeType type, struct node **out)
{
	*out = node_of_type(handle, type);
	return *out ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGraphMemcpyNodeGetParams(CUgraphNode hNode, CUDA_MEMCPY3D *nodeParams)
{
	struct node *node;

	return CALL(NEED_CONTEXT, find(hNode, CU_GRAPH_NODE_TYPE_MEMCPY, &node) ?:
					  PUT(nodeParams, copy_params(&node->op->copy)));
}

CUresult cuGraphMemcpyNodeSetParams(CUgraphNode hNode, const CUDA_MEMCPY3D *nodeParams)
{
	struct node *node;

	return CALL(NEED_CONTEXT,
		    find(hNode, CU_GRAPH_NODE_TYPE_MEMCPY, &node) ?: set_copy(node, nodeParams));
}

CUresult cuGraphMemsetNodeGetParams(CUgraphNode hNode, CUDA_MEMSET_NODE_PARAMS *nodeParams)
{
	struct node *node;

	return CALL(NEED_CONTEXT, find(hNode, CU_GRAPH_NODE_TYPE_MEMSET, &node) ?:
					  PUT(nodeParams, fill_params(&node->op->copy)));
}

CUresult cuGraphMemsetNodeSetParams(CUgraphNode hNode, const CUDA_MEMSET_NODE_PARAMS *nodeParams)
{
	struct node *node;

	return CALL(NEED_CONTEXT,
		    find(hNode, CU_GRAPH_NODE_TYPE_MEMSET, &node) ?: set_fill(node, nodeParams));
}
