// SPDX-License-Identifier: MIT
/*
 * Builds a program into a CUgraph, node by node: a stream capture would collide
 * with any thread that synchronises the context.
 */
#include "core/vec.h"
#include "device/cuda/foreign.h"
#include "device/cuda/program.h"

struct builder {
	struct cuda_device *dev;
	CUgraph graph;
	VEC(CUgraphNode) after; /* what the next node waits for */
	CUgraphNode staged; /* the last that uses the stage, of which there is only one */
};

static int wait_for(struct builder *b, CUgraphNode node)
{
	return vec_push(&b->after, node);
}

/* Makes a driver call that adds a node, which is then all that the next one waits for. */
#define add(b, call, ...)                                                                     \
	({                                                                                    \
		CUgraphNode node_ = NULL;                                                     \
		int err_ = cuda_do((b)->dev, call, &node_, (b)->graph,                        \
				   (b)->after.count ? (b)->after.at : NULL, (b)->after.count, \
				   ##__VA_ARGS__);                                            \
                                                                                              \
		(b)->after.count = 0;                                                         \
		err_ ? err_ : wait_for(b, node_);                                             \
	})

static CUDA_MEMCPY3D dma_params(const struct command *c)
{
	CUDA_MEMCPY3D params = { .WidthInBytes = c->count, .Height = 1, .Depth = 1 };

	if (c->copy.src == MEMORY_DEVICE) {
		params.srcMemoryType = CU_MEMORYTYPE_DEVICE;
		params.srcDevice = (uintptr_t)c->src;
	} else {
		params.srcMemoryType = CU_MEMORYTYPE_HOST;
		params.srcHost = c->src;
	}
	if (c->copy.dst == MEMORY_DEVICE) {
		params.dstMemoryType = CU_MEMORYTYPE_DEVICE;
		params.dstDevice = (uintptr_t)c->dst;
	} else {
		params.dstMemoryType = CU_MEMORYTYPE_HOST;
		params.dstHost = c->dst;
	}
	return params;
}

/* Shortens *@count to what is left of the mapping at @addr. */
static int clip(struct cuda_device *dev, const char *addr, enum memory_kind memory, uint64_t *count)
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

/* A stream's copy may span mappings, but nothing promises that a node may. */
static int add_dma(struct builder *b, const struct command *copy)
{
	struct command part = *copy;
	int ret = 0;

	for (uint64_t at = 0; at < copy->count && !ret; at += part.count) {
		CUDA_MEMCPY3D dma;

		part.count = copy->count - at;
		part.dst = copy->dst + at;
		part.src = copy->src + at;
		ret = clip(b->dev, part.dst, part.copy.dst, &part.count);
		if (!ret)
			ret = clip(b->dev, part.src, part.copy.src, &part.count);
		dma = dma_params(&part);
		if (!ret)
			ret = add(b, GraphAddMemcpyNode, &dma, b->dev->context);
	}
	return ret;
}

static int add_kernel(struct builder *b, struct command *c)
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

	return add(b, GraphAddKernelNode, &kernel);
}

static int wait_for_stage(struct builder *b)
{
	for (size_t i = 0; i < b->after.count; i++)
		if (b->after.at[i] == b->staged)
			return 0;
	return b->staged ? wait_for(b, b->staged) : 0;
}

static int add_step(struct builder *b, struct step *step)
{
	const CUDA_HOST_NODE_PARAMS host = { .fn = step_run_on_host, .userData = step };
	int ret = step->staged ? wait_for_stage(b) : 0;

	if (ret)
		return ret;
	if (step->kind == STEP_HOST)
		ret = add(b, GraphAddHostNode, &host);
	else if (step->kind == STEP_DMA)
		ret = add_dma(b, &step->command);
	else
		ret = add_kernel(b, &step->command);
	if (!ret && step->staged)
		b->staged = b->after.at[0];
	return ret;
}

static int add_nodes(struct builder *b, struct program *program, const struct replay *replay)
{
	struct step *step = program->steps + program->uploads,
		    *end = program->steps + program->count;
	CUgraphNode *lasts = new_array(replay->nr_nodes, sizeof(CUgraphNode));
	int ret = lasts ? 0 : no_memory();

	for (size_t i = 0; i < replay->nr_nodes && !ret; i++) {
		const struct replay_node *node = &replay->nodes[i];

		b->after.count = 0;
		for (size_t j = 0; j < node->nr_after && !ret; j++)
			ret = wait_for(b, lasts[node->after[j]]);
		if (!ret && (step == end || step->origin >= node->end))
			ret = add(b, GraphAddEmptyNode);
		while (!ret && step < end && step->origin < node->end)
			ret = add_step(b, step++);
		if (!ret)
			lasts[i] = b->after.at[0];
	}
	free(lasts);
	return ret;
}

void executable_put(struct device *device, void *opaque)
{
	struct executable *executable = opaque;

	if (!executable || --executable->refs)
		return;
	cuda_release(to_cuda(device), GraphExecDestroy, executable->handle);
	free(executable);
}

/* Launches that are queued keep the old nodes. After a failure the executable is not trusted. */
static bool update(struct cuda_device *dev, struct replay *replay, CUgraph graph)
{
	struct executable *executable = replay->executable;
	CUgraphExecUpdateResultInfo why;

	if (executable && !cuda_call(dev, GraphExecUpdate, executable->handle, graph, &why)) {
		replay->updates++;
		return true;
	}
	executable_put(&dev->base, executable);
	replay->executable = NULL;
	return false;
}

static int instantiate(struct cuda_device *dev, struct replay *replay, CUgraph graph,
		       uint64_t flags)
{
	struct executable *executable = malloc(sizeof(*executable));
	int ret = executable ? cuda_do(dev, GraphInstantiateWithFlags, &executable->handle, graph,
				       flags) :
			       no_memory();

	if (ret) {
		free(executable);
		return ret;
	}
	executable->refs = 1;
	replay->executable = executable;
	replay->instantiations++;
	return 0;
}

int executable_make(struct cuda_device *dev, struct replay *replay, CUgraph graph, uint64_t flags)
{
	return update(dev, replay, graph) ? 0 : instantiate(dev, replay, graph, flags);
}

static int build(struct program *program, struct replay *replay)
{
	struct builder b = { program->dev };
	int ret = program_upload(program);

	if (!ret)
		ret = cuda_do(b.dev, GraphCreate, &b.graph, 0);
	if (ret)
		return ret;
	ret = add_nodes(&b, program, replay) ?: executable_make(b.dev, replay, b.graph, 0);
	cuda_release(b.dev, GraphDestroy, b.graph);
	free(b.after.at);
	return ret;
}

int program_instantiate(struct program *program, struct replay *replay)
{
	int ret = replay->foreign ? foreign_instantiate(program->dev, replay) :
				    build(program, replay);

	if (!ret) {
		program->executable = replay->executable;
		program->executable->refs++;
	}
	return ret;
}
