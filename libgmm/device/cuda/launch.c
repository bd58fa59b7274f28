// SPDX-License-Identifier: MIT
/* Queues the steps of a prepared batch on a CUstream. */
#include "device/cuda/batch.h"

void CUDA_CB cuda_run_host_step(void *arg)
{
	const struct cuda_step *step = arg;
	struct cuda_batch *prepared = step->prepared;

	prepared->on_host++;
	/* Tables are always uploaded: the kernel runs regardless, and must not read garbage. */
	if (step < prepared->steps + prepared->uploads || batch_may_run(prepared->batch))
		host_execute(prepared->dev->base.workers, &step->command);
	prepared->on_host--;
}

static int queue_dma(struct cuda_device *dev, const struct command *c, CUstream stream)
{
	CUdeviceptr dst = (uintptr_t)c->dst, src = (uintptr_t)c->src;

	if (c->copy.peer.dst)
		return cuda_do(dev, MemcpyPeerAsync, dst, to_cuda(c->copy.peer.dst)->context, src,
			       to_cuda(c->copy.peer.src)->context, c->count, stream);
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

static int queue_executable(const struct cuda_batch *prepared, CUstream stream)
{
	/* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): set for STEP_FOREIGN */
	return cuda_do(prepared->dev, GraphLaunch, prepared->executable->handle, stream);
}

int cuda_batch_launch(struct cuda_batch *prepared, CUstream stream)
{
	struct cuda_device *dev = prepared->dev;
	int ret = 0;

	if (prepared->executable && !prepared->stepwise)
		return queue_executable(prepared, stream);

	for (size_t i = 0; i < prepared->count && !ret; i++) {
		struct cuda_step *step = &prepared->steps[i];

		if (step->kind == STEP_HOST)
			ret = cuda_do(dev, LaunchHostFunc, stream, cuda_run_host_step, step);
		else if (step->kind == STEP_DMA)
			ret = queue_dma(dev, &step->command, stream);
		else if (step->kind == STEP_FOREIGN)
			ret = queue_executable(prepared, stream);
		else
			ret = queue_kernel(dev, &step->command, stream);
	}
	return ret;
}

/* The batch owns its staging buffer and has not been launched, so the CPU may fill it at once. */
int cuda_batch_upload(struct cuda_batch *prepared)
{
	struct cuda_device *dev = prepared->dev;
	CUstream stream;
	int ret;

	if (!prepared->uploads)
		return 0;
	ret = cuda_do(dev, StreamCreate, &stream, CU_STREAM_NON_BLOCKING);
	if (ret)
		return ret;
	for (size_t i = 0; i < prepared->uploads && !ret; i++) {
		struct cuda_step *step = &prepared->steps[i];

		if (step->kind == STEP_HOST) {
			cuda_run_host_step(step);
			continue;
		}
		ret = queue_dma(dev, &step->command, stream);
		if (!ret)
			ret = cuda_errno(
				dev, "cuStreamSynchronize",
				cuda_retry_once(cuda_call(dev, StreamSynchronize, stream)));
	}
	cuda_release(dev, StreamDestroy, stream);
	return ret;
}
