// SPDX-License-Identifier: MIT
/* Puts steps on a stream. */
#include "device/cuda/program.h"
#include "device/host/host.h"

void CUDA_CB step_run_on_host(void *arg)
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

static int queue_executable(const struct program *program, CUstream stream)
{
	/* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): a foreign step comes with one */
	return cuda_do(program->dev, GraphLaunch, program->executable->handle, stream);
}

int program_launch(struct program *program, CUstream stream)
{
	struct cuda_device *dev = program->dev;
	int ret = 0;

	if (program->executable && !program->stepwise)
		return queue_executable(program, stream);

	for (size_t i = 0; i < program->count && !ret; i++) {
		struct step *step = &program->steps[i];

		if (step->kind == STEP_HOST)
			ret = cuda_do(dev, LaunchHostFunc, stream, step_run_on_host, step);
		else if (step->kind == STEP_DMA)
			ret = queue_dma(dev, &step->command, stream);
		else if (step->kind == STEP_FOREIGN)
			ret = queue_executable(program, stream);
		else
			ret = queue_kernel(dev, &step->command, stream);
	}
	return ret;
}

/* The stage is the program's own and nothing has been launched, so the CPU may fill it at once. */
int program_upload(struct program *program)
{
	struct cuda_device *dev = program->dev;
	CUstream stream;
	int ret;

	if (!program->uploads)
		return 0;
	ret = cuda_do(dev, StreamCreate, &stream, CU_STREAM_NON_BLOCKING);
	if (ret)
		return ret;
	for (size_t i = 0; i < program->uploads && !ret; i++) {
		struct step *step = &program->steps[i];

		if (step->kind == STEP_HOST) {
			step_run_on_host(step);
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
