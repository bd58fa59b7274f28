// SPDX-License-Identifier: MIT
/* Hands steps to the driver: to a stream, or as the nodes of a graph. */
#include "device/cuda/program.h"
#include "device/host/host.h"

#define BLOCK_THREADS 256
/* Far more than any GPU runs at once. The kernel's own loop covers the rest. */
#define MAX_BLOCKS (1U << 20)

static unsigned int blocks_for(uint64_t count)
{
	return min_u64(div_up(count, BLOCK_THREADS), MAX_BLOCKS);
}

static void CUDA_CB run_on_host(void *arg)
{
	const struct step *step = arg;
	struct program *program = step->program;

	program->on_host++;
	/* A kernel runs whatever is admitted, and must not take other bytes for its table. */
	if (step < program->steps + program->uploads || batch_admitted(program->batch))
		host_execute(program->dev->base.workers, &step->command);
	program->on_host--;
}

static int queue_dma(struct cuda_device *dev, const struct command *c, CUstream stream)
{
	CUdeviceptr dst = (uintptr_t)c->dst, src = (uintptr_t)c->src;

	if (c->copy.dst != MEMORY_DEVICE)
		return cuda_do(dev, MemcpyDtoHAsync, c->dst, src, c->count, stream);
	if (c->copy.src != MEMORY_DEVICE)
		return cuda_do(dev, MemcpyHtoDAsync, dst, c->src, c->count, stream);
	return cuda_do(dev, MemcpyDtoDAsync, dst, src, c->count, stream);
}

static int queue_kernel(struct cuda_device *dev, struct command *c, CUstream stream)
{
	void *params[] = { &c->count, c->kernel.args };

	return cuda_do(dev, LaunchKernel, c->kernel.function, blocks_for(c->count), 1, 1,
		       BLOCK_THREADS, 1, 1, 0, stream, params, NULL);
}

int program_launch(struct program *program, CUstream stream)
{
	struct cuda_device *dev = program->dev;
	int ret = 0;

	if (program->exec)
		return cuda_do(dev, GraphLaunch, program->exec, stream);

	for (size_t i = 0; i < program->count && !ret; i++) {
		struct step *step = &program->steps[i];

		if (step->kind == STEP_HOST)
			ret = cuda_do(dev, LaunchHostFunc, stream, run_on_host, step);
		else if (step->kind == STEP_DMA)
			ret = queue_dma(dev, &step->command, stream);
		else
			ret = queue_kernel(dev, &step->command, stream);
	}
	return ret;
}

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
	CUdeviceptr start;
	size_t size;
	int ret;

	if (memory != MEMORY_DEVICE)
		return 0;
	ret = cuda_do(dev, MemGetAddressRange, &start, &size, (uintptr_t)addr);
	if (!ret)
		*count = min_u64(*count, start + size - (uintptr_t)addr);
	return ret;
}

/* A stream's copy may span mappings, but nothing promises that a node may. */
static int add_dma_nodes(struct cuda_device *dev, CUgraph graph, const struct command *copy,
			 CUgraphNode *last)
{
	struct command part = *copy;
	int ret = 0;

	for (uint64_t at = 0; at < copy->count && !ret; at += part.count) {
		CUgraphNode before = *last, *after = before ? &before : NULL;
		CUDA_MEMCPY3D dma;

		part.count = copy->count - at;
		part.dst = copy->dst + at;
		part.src = copy->src + at;
		ret = clip(dev, part.dst, part.copy.dst, &part.count);
		if (!ret)
			ret = clip(dev, part.src, part.copy.src, &part.count);
		dma = dma_params(&part);
		if (!ret)
			ret = cuda_do(dev, GraphAddMemcpyNode, last, graph, after, !!after, &dma,
				      dev->context);
	}
	return ret;
}

/* Adds a node behind *@last, which is NULL for the first, and makes it the last. */
static int add_node(struct cuda_device *dev, CUgraph graph, struct step *step, CUgraphNode *last)
{
	CUgraphNode before = *last, *after = before ? &before : NULL;
	struct command *c = &step->command;

	if (step->kind == STEP_HOST) {
		CUDA_HOST_NODE_PARAMS host = { .fn = run_on_host, .userData = step };

		return cuda_do(dev, GraphAddHostNode, last, graph, after, !!after, &host);
	}
	if (step->kind == STEP_DMA)
		return add_dma_nodes(dev, graph, c, last);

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

	return cuda_do(dev, GraphAddKernelNode, last, graph, after, !!after, &kernel);
}

/* The stage is the program's own and nothing has been launched, so the CPU may fill it at once. */
static int upload_now(struct program *program)
{
	struct cuda_device *dev = program->dev;
	CUstream stream;
	int ret = cuda_do(dev, StreamCreate, &stream, CU_STREAM_NON_BLOCKING);

	if (ret)
		return ret;
	for (size_t i = 0; i < program->uploads && !ret; i++) {
		struct step *step = &program->steps[i];

		if (step->kind == STEP_HOST) {
			run_on_host(step);
			continue;
		}
		ret = queue_dma(dev, &step->command, stream);
		if (!ret)
			ret = cuda_errno(dev, "cuStreamSynchronize",
					 cuda_insist(cuda_call(dev, StreamSynchronize, stream)));
	}
	cuda_release(dev, StreamDestroy, stream);
	return ret;
}

/* Node by node: a stream capture would collide with any thread that synchronises the context. */
int program_instantiate(struct program *program)
{
	struct cuda_device *dev = program->dev;
	CUgraphNode last = NULL;
	CUgraphExec exec;
	CUgraph graph;
	int ret = program->uploads ? upload_now(program) : 0;

	if (!ret)
		ret = cuda_do(dev, GraphCreate, &graph, 0);
	if (ret)
		return ret;
	for (size_t i = program->uploads; i < program->count && !ret; i++)
		ret = add_node(dev, graph, &program->steps[i], &last);
	if (!ret)
		ret = cuda_do(dev, GraphInstantiateWithFlags, &exec, graph, 0);
	if (!ret)
		program->exec = exec;
	cuda_release(dev, GraphDestroy, graph);
	return ret;
}
