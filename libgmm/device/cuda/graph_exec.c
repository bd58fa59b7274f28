// SPDX-License-Identifier: MIT
/*
 * Builds a prepared batch into a CUgraph, and instantiates or updates its executable graph. Nodes
 * are added explicitly: a stream capture would fail if any thread synchronised the context.
 */
#include "core/vec.h"
#include "device/cuda/foreign_graph.h"
#include "device/cuda/batch.h"

struct cuda_graph_builder {
	struct cuda_device *dev;
	CUgraph graph;
	VEC(CUgraphNode) after; /* the dependencies of the next node */
	CUgraphNode staged; /* the last node that uses the batch's one staging buffer */
};

/* Makes a driver call that adds a node, which becomes the next node's only dependency. */
#define add_graph_node(b, call, ...)                                                          \
	({                                                                                    \
		CUgraphNode node_ = NULL;                                                     \
		int err_ = cuda_do((b)->dev, call, &node_, (b)->graph,                        \
				   (b)->after.count ? (b)->after.at : NULL, (b)->after.count, \
				   ##__VA_ARGS__);                                            \
                                                                                              \
		(b)->after.count = 0;                                                         \
		err_ ? err_ : vec_push(&(b)->after, node_);                                   \
	})

/* Reduces *@count to the bytes that are left in the device mapping at @addr. */
static int clip_to_mapping(struct cuda_device *dev, const char *addr, enum memory_kind memory,
			   uint64_t *count)
{
	CUdeviceptr start = 0;
	size_t size = 0;
	int ret;

	if (memory != MEMORY_DEVICE)
		return 0;
	ret = cuda_do(dev, MemGetAddressRange, &start, &size, (uintptr_t)addr);
	if (!ret)
		*count = min_u64(*count, start + size - (uintptr_t)addr);
	return ret;
}

/* A copy on a stream may span mappings, but CUDA does not promise that a copy node may. */
static int add_dma(struct cuda_graph_builder *b, const struct command *copy)
{
	struct command part = *copy;
	int ret = 0;

	for (uint64_t at = 0; at < copy->count && !ret; at += part.count) {
		CUDA_MEMCPY3D dma = { .Height = 1, .Depth = 1 };

		part.count = copy->count - at;
		part.dst = copy->dst + at;
		part.src = copy->src + at;
		ret = clip_to_mapping(b->dev, part.dst, part.copy.dst, &part.count);
		if (!ret)
			ret = clip_to_mapping(b->dev, part.src, part.copy.src, &part.count);
		dma.WidthInBytes = part.count;
		MEMCPY_SET(dma, dst, (uintptr_t)part.dst, part.copy.dst != MEMORY_DEVICE);
		MEMCPY_SET(dma, src, (uintptr_t)part.src, part.copy.src != MEMORY_DEVICE);
		if (!ret)
			ret = add_graph_node(b, GraphAddMemcpyNode, &dma, b->dev->context);
	}
	return ret;
}

static int add_kernel(struct cuda_graph_builder *b, struct command *c)
{
	CUDA_KERNEL_NODE_PARAMS_v2 kernel = {
		.func = c->kernel.function,
		.gridDimX = blocks_for(c->count),
		.gridDimY = 1,
		.gridDimZ = 1,
		.blockDimX = BLOCK_THREADS,
		.blockDimY = 1,
		.blockDimZ = 1,
		.kernelParams = (void *[]){ &c->count, c->kernel.args },
	};

	return add_graph_node(b, GraphAddKernelNode, &kernel);
}

static int depend_on_staging(struct cuda_graph_builder *b)
{
	for (size_t i = 0; i < b->after.count; i++)
		if (b->after.at[i] == b->staged)
			return 0;
	return b->staged ? vec_push(&b->after, b->staged) : 0;
}

static int add_step(struct cuda_graph_builder *b, struct cuda_step *step)
{
	const CUDA_HOST_NODE_PARAMS host = { .fn = cuda_run_host_step, .userData = step };
	int ret = step->staged ? depend_on_staging(b) : 0;

	if (ret)
		return ret;
	if (step->kind == STEP_HOST)
		ret = add_graph_node(b, GraphAddHostNode, &host);
	else if (step->kind == STEP_DMA)
		ret = add_dma(b, &step->command);
	else
		ret = add_kernel(b, &step->command);
	if (!ret && step->staged)
		b->staged = b->after.at[0];
	return ret;
}

static int add_nodes(struct cuda_graph_builder *b, struct cuda_batch *prepared,
		     const struct replay *replay)
{
	struct cuda_step *step = prepared->steps + prepared->uploads,
			 *end = prepared->steps + prepared->count;
	CUgraphNode *tails = new_array(replay->nr_nodes, sizeof(CUgraphNode));
	int ret = tails ? 0 : no_memory();

	for (size_t i = 0; i < replay->nr_nodes && !ret; i++) {
		const struct replay_node *node = &replay->nodes[i];

		b->after.count = 0;
		for (size_t j = 0; j < node->nr_after && !ret; j++)
			ret = vec_push(&b->after, tails[node->after[j]]);
		if (!ret && (step == end || step->origin >= node->end))
			ret = add_graph_node(b, GraphAddEmptyNode);
		while (!ret && step < end && step->origin < node->end)
			ret = add_step(b, step++);
		if (!ret)
			tails[i] = b->after.at[0];
	}
	free(tails);
	return ret;
}

void cuda_exec_put(struct device *device, void *opaque)
{
	struct cuda_exec *exec = opaque;

	if (!exec || --exec->refs)
		return;
	cuda_release(to_cuda(device), GraphExecDestroy, exec->handle);
	free(exec);
}

int cuda_exec_update(struct cuda_device *dev, struct replay *replay, CUgraph graph, uint64_t flags)
{
	struct cuda_exec *exec = replay->executable;
	CUgraphExecUpdateResultInfo why;
	int ret;

	/* An update does not affect launches that are already queued. */
	if (exec && !cuda_call(dev, GraphExecUpdate, exec->handle, graph, &why)) {
		replay->updates++;
		return 0;
	}
	/* After a failed update the executable graph is not trusted. */
	cuda_exec_put(&dev->base, exec);
	replay->executable = NULL;

	exec = malloc(sizeof(*exec));
	if (!exec)
		return no_memory();
	ret = cuda_do(dev, GraphInstantiateWithFlags, &exec->handle, graph, flags);
	if (ret) {
		free(exec);
		return ret;
	}
	exec->refs = 1;
	replay->executable = exec;
	replay->instantiations++;
	return 0;
}

static int build(struct cuda_batch *prepared, struct replay *replay)
{
	struct cuda_graph_builder b = { prepared->dev };
	int ret = cuda_batch_upload(prepared);

	if (!ret)
		ret = cuda_do(b.dev, GraphCreate, &b.graph, 0);
	if (ret)
		return ret;
	ret = add_nodes(&b, prepared, replay) ?: cuda_exec_update(b.dev, replay, b.graph, 0);
	cuda_release(b.dev, GraphDestroy, b.graph);
	free(b.after.at);
	return ret;
}

int cuda_batch_instantiate(struct cuda_batch *prepared, struct replay *replay)
{
	int ret = replay->foreign ? cuda_foreign_instantiate(prepared->dev, replay) :
				    build(prepared, replay);

	if (!ret) {
		prepared->executable = replay->executable;
		prepared->executable->refs++;
	}
	return ret;
}
