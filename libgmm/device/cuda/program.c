// SPDX-License-Identifier: MIT
/* Turns commands into steps. */
#include <sched.h>

#include "device/cuda/program.h"

int stage_create(struct cuda_device *dev, void **out)
{
	const struct host_layout layout = { STAGE_SIZE, STAGE_SIZE, .dontfork = true };

	return device_map_pinned(&dev->base, layout, out);
}

void stage_destroy(struct cuda_device *dev, void *stage)
{
	if (!stage)
		return;
	dev->base.ops->unpin(&dev->base, stage);
	host_unmap(stage, STAGE_SIZE, 0);
}

static bool touches(const struct command *copy, enum memory_kind kind)
{
	return copy->copy.dst == kind || copy->copy.src == kind;
}

static bool is_staged(const struct command *c)
{
	return c->kind == COMMAND_COPY && touches(c, MEMORY_DEVICE) && touches(c, MEMORY_PAGEABLE);
}

bool batch_needs_stage(const struct batch *batch)
{
	for (size_t i = 0; i < batch->count; i++)
		if (is_staged(&batch->commands[i]))
			return true;
	return false;
}

static struct step *add_step(struct program *program, enum step_kind kind, const struct command *c)
{
	struct step *step = &program->steps[program->count++];

	*step = (struct step){ .kind = kind, .command = *c, .program = program };
	return step;
}

static void add_copy(struct program *program, const struct command *copy)
{
	add_step(program, touches(copy, MEMORY_DEVICE) ? STEP_DMA : STEP_HOST, copy);
}

static void add_staged(struct program *program, const struct command *copy, void *stage)
{
	struct command in = *copy, out = *copy;

	in.dst = stage;
	out.src = stage;
	in.copy.dst = out.copy.src = MEMORY_PINNED;
	for (uint64_t at = 0; at < copy->count; at += STAGE_SIZE) {
		in.count = out.count = min_u64(STAGE_SIZE, copy->count - at);
		in.src = copy->src + at;
		out.dst = copy->dst + at;
		add_copy(program, &in);
		add_copy(program, &out);
	}
}

static struct step *add_builtin(struct program *program, const struct command *c, void *function)
{
	struct command kernel = { COMMAND_KERNEL, c->count, .kernel.function = function };
	struct step *step = add_step(program, STEP_KERNEL, &kernel);

	step->command.kernel.args = &step->args;
	return step;
}

static void add_command(struct program *program, const struct command *c, void *stage)
{
	switch (c->kind) {
	case COMMAND_COPY:
		if (is_staged(c))
			add_staged(program, c, stage);
		else
			add_copy(program, c);
		break;
	case COMMAND_FILL:
		add_builtin(program, c, program->dev->fill)->args.fill =
			(struct fill_args){ c->dst, c->fill.element, c->fill.width };
		break;
	case COMMAND_CAST:
		add_builtin(program, c, program->dev->cast)->args.cast =
			(struct cast_args){ (uint16_t *)c->dst, c->src, c->cast.from };
		break;
	case COMMAND_KERNEL:
		add_step(program, STEP_KERNEL, c);
		break;
	}
}

int program_create(struct cuda_device *dev, const struct batch *batch, void *stage,
		   struct program **out)
{
	struct program *program;
	size_t steps = 0;

	for (size_t i = 0; i < batch->count; i++) {
		const struct command *c = &batch->commands[i];

		if ((c->kind == COMMAND_FILL || c->kind == COMMAND_CAST) && dev->no_kernels.err)
			return error_recall(&dev->no_kernels);
		steps += is_staged(c) ? 2 * div_up(c->count, STAGE_SIZE) : 1;
	}
	program = calloc(1, sizeof(*program) + steps * sizeof(struct step));
	if (!program)
		return no_memory();
	program->dev = dev;
	program->batch = batch;
	for (size_t i = 0; i < batch->count; i++)
		add_command(program, &batch->commands[i], stage);
	*out = program;
	return 0;
}

void program_destroy(struct program *program)
{
	/* After a sticky error a wait returns at once, whatever is still running. */
	while (program->on_host)
		sched_yield();
	if (program->exec)
		cuda_release(program->dev, GraphExecDestroy, program->exec);
	stage_destroy(program->dev, program->own_stage);
	free(program);
}
