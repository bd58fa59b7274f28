// SPDX-License-Identifier: MIT
/* Turns commands into steps. */
#include <sched.h>

#include "device/cuda/program.h"
#include "device/cuda/cast_table.h"

static bool touches(const struct command *copy, enum memory_kind kind)
{
	return copy->copy.dst == kind || copy->copy.src == kind;
}

static bool is_staged(const struct command *c)
{
	return c->kind == COMMAND_COPY && touches(c, MEMORY_DEVICE) && touches(c, MEMORY_PAGEABLE);
}

static bool is_gpu_cast(const struct command *c)
{
	return c->kind == COMMAND_CAST && !c->cast.on_cpu;
}

static bool needs_own_kernel(const struct command *c)
{
	/* A put has no function if those could not be loaded. */
	if (c->kind == COMMAND_KERNEL)
		return !c->kernel.on_cpu && !c->kernel.function;
	return c->kind == COMMAND_FILL || is_gpu_cast(c);
}

static bool has_long_table(const struct command *c)
{
	return is_gpu_cast(c) && table_slots(c) > CAST_FEW_SLOTS;
}

bool batch_needs_stage(const struct batch *batch)
{
	for (size_t i = 0; i < batch->count; i++)
		if (is_staged(&batch->commands[i]) || has_long_table(&batch->commands[i]))
			return true;
	return false;
}

static struct step *add_step(struct program *program, enum step_kind kind, const struct command *c)
{
	struct step *step = &program->steps[program->count++];

	*step = (struct step){ .kind = kind, .command = *c, .program = program };
	return step;
}

static struct step *add_copy(struct program *program, const struct command *copy)
{
	return add_step(program, touches(copy, MEMORY_DEVICE) ? STEP_DMA : STEP_HOST, copy);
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
		add_copy(program, &in)->staged = true;
		add_copy(program, &out)->staged = true;
	}
}

static struct step *add_builtin(struct program *program, const struct command *c, void *function)
{
	struct command kernel = { COMMAND_KERNEL, c->count, .kernel.function = function };
	struct step *step = add_step(program, STEP_KERNEL, &kernel);

	step->command.kernel.args = &step->args;
	return step;
}

/* Where the next cast's table goes. */
struct cursor {
	struct cast_few_args *few;
	union cast_slot *table;
	const union cast_slot *on_device;
};

static void add_cast(struct program *program, const struct command *c, struct cursor *next)
{
	size_t slots = table_slots(c);
	struct step *step;

	if (slots > CAST_FEW_SLOTS) {
		step = add_builtin(program, c, program->dev->cast_many);
		step->args.cast = (struct cast_many_args){ c->cast.nr, next->on_device };
		step->command.count = table_write(next->table, c);
		next->table += slots;
		next->on_device += slots;
	} else {
		step = add_builtin(program, c, program->dev->cast_few);
		step->command.kernel.args = next->few;
		step->command.count = table_write(next->few->table, c);
		next->few++->nr = c->cast.nr;
	}
}

static void add_command(struct program *program, const struct command *c, struct stage *stage,
			struct cursor *next)
{
	switch (c->kind) {
	case COMMAND_COPY:
		if (is_staged(c))
			add_staged(program, c, stage->pinned);
		else
			add_copy(program, c);
		break;
	case COMMAND_FILL:
		add_builtin(program, c, program->dev->fill)->args.fill =
			(struct fill_args){ c->dst, c->fill.element, c->fill.width };
		break;
	case COMMAND_CAST:
		if (c->cast.on_cpu)
			add_step(program, STEP_HOST, c);
		else
			add_cast(program, c, next);
		break;
	case COMMAND_KERNEL:
		add_step(program, c->kernel.on_cpu ? STEP_HOST : STEP_KERNEL, c);
		break;
	case COMMAND_FOREIGN:
		add_step(program, STEP_FOREIGN, c);
		program->stepwise = true;
		break;
	}
}

static int add_uploads(struct program *program, size_t size, struct stage *stage,
		       struct cursor *next)
{
	struct command copy = { COMMAND_COPY, size, .copy = { MEMORY_DEVICE, MEMORY_PAGEABLE } };
	int ret = stage_scratch(program->dev, stage, size, &copy.dst);

	if (ret)
		return ret;
	program->tables = calloc(1, size);
	if (!program->tables)
		return no_memory();
	copy.src = (const char *)program->tables;
	add_staged(program, &copy, stage->pinned);
	program->uploads = program->count;
	next->table = program->tables;
	next->on_device = (const union cast_slot *)copy.dst;
	return 0;
}

int program_create(struct cuda_device *dev, const struct batch *batch, void *stage,
		   struct program **out)
{
	size_t steps = 0, few = 0, table_bytes = 0;
	struct cursor next = {};
	struct program *program;
	int ret;

	for (size_t i = 0; i < batch->count; i++) {
		const struct command *c = &batch->commands[i];

		if (needs_own_kernel(c) && dev->no_kernels.err)
			return error_recall(&dev->no_kernels);
		steps += is_staged(c) ? 2 * div_up(c->count, STAGE_SIZE) : 1;
		if (has_long_table(c))
			table_bytes += table_slots(c) * sizeof(union cast_slot);
		else
			few += is_gpu_cast(c);
	}
	steps += 2 * div_up(table_bytes, STAGE_SIZE);
	program = calloc(1, sizeof(*program) + steps * sizeof(struct step) +
				    few * sizeof(struct cast_few_args));
	if (!program)
		return no_memory();
	program->dev = dev;
	program->batch = batch;
	next.few = (struct cast_few_args *)&program->steps[steps];

	ret = table_bytes ? add_uploads(program, table_bytes, stage, &next) : 0;
	if (ret) {
		program_destroy(program);
		return ret;
	}
	for (size_t i = 0, step = program->count; i < batch->count; i++) {
		add_command(program, &batch->commands[i], stage, &next);
		while (step < program->count)
			program->steps[step++].origin = i;
	}
	*out = program;
	return 0;
}

void program_destroy(struct program *program)
{
	/* After a sticky error a wait returns at once, whatever is still running. */
	while (program->on_host)
		sched_yield();
	executable_put(&program->dev->base, program->executable);
	stage_destroy(program->dev, program->own_stage);
	free(program->tables);
	free(program);
}
