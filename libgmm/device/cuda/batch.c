// SPDX-License-Identifier: MIT
/* Prepares a batch: lowers its commands to steps. */
#include <sched.h>

#include "device/cuda/batch.h"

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

static bool needs_builtin_kernel(const struct command *c)
{
	/* A put has no function if the built-in kernels could not be loaded. */
	if (c->kind == COMMAND_KERNEL)
		return !c->kernel.on_cpu && !c->kernel.function;
	return c->kind == COMMAND_FILL || is_gpu_cast(c);
}

static bool has_long_table(const struct command *c)
{
	return is_gpu_cast(c) && cuda_cast_table_slots(c) > CAST_FEW_SLOTS;
}

static bool needs_staging(const struct batch *batch)
{
	for (size_t i = 0; i < batch->count; i++)
		if (is_staged(&batch->commands[i]) || has_long_table(&batch->commands[i]))
			return true;
	return false;
}

static struct cuda_step *add_step(struct cuda_batch *prepared, enum cuda_step_kind kind,
				  const struct command *c)
{
	struct cuda_step *step = &prepared->steps[prepared->count++];

	*step = (struct cuda_step){ .kind = kind, .command = *c, .prepared = prepared };
	return step;
}

static struct cuda_step *add_copy(struct cuda_batch *prepared, const struct command *copy)
{
	return add_step(prepared, touches(copy, MEMORY_DEVICE) ? STEP_DMA : STEP_HOST, copy);
}

static void add_staged(struct cuda_batch *prepared, const struct command *copy, void *pinned)
{
	struct command in = *copy, out = *copy;

	in.dst = pinned;
	out.src = pinned;
	in.copy.dst = out.copy.src = MEMORY_PINNED;
	for (uint64_t at = 0; at < copy->count; at += STAGING_SIZE) {
		in.count = out.count = min_u64(STAGING_SIZE, copy->count - at);
		in.src = copy->src + at;
		out.dst = copy->dst + at;
		add_copy(prepared, &in)->staged = true;
		add_copy(prepared, &out)->staged = true;
	}
}

static struct cuda_step *add_builtin(struct cuda_batch *prepared, const struct command *c,
				     void *function)
{
	struct command kernel = { COMMAND_KERNEL, c->count, .kernel.function = function };
	struct cuda_step *step = add_step(prepared, STEP_KERNEL, &kernel);

	step->command.kernel.args = &step->args;
	return step;
}

/* Where the next cast's table goes. */
struct cast_table_cursor {
	struct cast_few_args *few;
	union cast_slot *table;
	const union cast_slot *on_device;
};

static void add_cast(struct cuda_batch *prepared, const struct command *c,
		     struct cast_table_cursor *next)
{
	size_t slots = cuda_cast_table_slots(c);
	struct cuda_step *step;

	if (slots > CAST_FEW_SLOTS) {
		step = add_builtin(prepared, c, prepared->dev->cast_many);
		step->args.cast = (struct cast_many_args){ c->cast.nr, next->on_device };
		step->command.count = cuda_cast_table_write(next->table, c);
		next->table += slots;
		next->on_device += slots;
	} else {
		step = add_builtin(prepared, c, prepared->dev->cast_few);
		step->command.kernel.args = next->few;
		step->command.count = cuda_cast_table_write(next->few->table, c);
		next->few++->nr = c->cast.nr;
	}
}

static void add_command(struct cuda_batch *prepared, const struct command *c,
			struct cuda_staging *staging, struct cast_table_cursor *next)
{
	switch (c->kind) {
	case COMMAND_COPY:
		if (is_staged(c))
			add_staged(prepared, c, staging->pinned);
		else
			add_copy(prepared, c);
		break;
	case COMMAND_FILL:
		add_builtin(prepared, c, prepared->dev->fill)->args.fill =
			(struct fill_args){ c->dst, c->fill.element, c->fill.width };
		break;
	case COMMAND_CAST:
		if (c->cast.on_cpu)
			add_step(prepared, STEP_HOST, c);
		else
			add_cast(prepared, c, next);
		break;
	case COMMAND_KERNEL:
		add_step(prepared, c->kernel.on_cpu ? STEP_HOST : STEP_KERNEL, c);
		break;
	case COMMAND_FOREIGN:
		add_step(prepared, STEP_FOREIGN, c);
		prepared->stepwise = true;
		break;
	}
}

static int add_uploads(struct cuda_batch *prepared, size_t size, struct cuda_staging *staging,
		       struct cast_table_cursor *next)
{
	struct command copy = { COMMAND_COPY, size, .copy = { MEMORY_DEVICE, MEMORY_PAGEABLE } };
	int ret = cuda_staging_scratch(prepared->dev, staging, size, &copy.dst);

	if (ret)
		return ret;
	prepared->tables = calloc(1, size);
	if (!prepared->tables)
		return no_memory();
	copy.src = (const char *)prepared->tables;
	add_staged(prepared, &copy, staging->pinned);
	prepared->uploads = prepared->count;
	next->table = prepared->tables;
	next->on_device = (const union cast_slot *)copy.dst;
	return 0;
}

static int lower(struct cuda_device *dev, const struct batch *batch, struct cuda_staging *staging,
		 struct cuda_batch **out)
{
	size_t steps = 0, few = 0, table_bytes = 0;
	struct cast_table_cursor next = {};
	struct cuda_batch *prepared;
	int ret;

	for (size_t i = 0; i < batch->count; i++) {
		const struct command *c = &batch->commands[i];

		ret = needs_builtin_kernel(c) ? error_restore(&dev->no_kernels) : 0;
		if (ret)
			return ret;
		steps += is_staged(c) ? 2 * div_up(c->count, STAGING_SIZE) : 1;
		if (has_long_table(c))
			table_bytes += cuda_cast_table_slots(c) * sizeof(union cast_slot);
		else
			few += is_gpu_cast(c);
	}
	steps += 2 * div_up(table_bytes, STAGING_SIZE);
	prepared = calloc(1, sizeof(*prepared) + steps * sizeof(struct cuda_step) +
				     few * sizeof(struct cast_few_args));
	if (!prepared)
		return no_memory();
	prepared->dev = dev;
	prepared->batch = batch;
	next.few = (struct cast_few_args *)&prepared->steps[steps];

	ret = table_bytes ? add_uploads(prepared, table_bytes, staging, &next) : 0;
	if (ret) {
		cuda_batch_destroy(prepared);
		return ret;
	}
	for (size_t i = 0, step = prepared->count; i < batch->count; i++) {
		add_command(prepared, &batch->commands[i], staging, &next);
		while (step < prepared->count)
			prepared->steps[step++].origin = i;
	}
	*out = prepared;
	return 0;
}

int cuda_batch_create(struct cuda_device *dev, struct batch *batch, struct cuda_staging **staging)
{
	struct cuda_staging *own = NULL, **used = staging ?: &own;
	struct cuda_batch *prepared = NULL;
	int ret = !*used && needs_staging(batch) ? cuda_staging_create(dev, used) : 0;

	if (!ret)
		ret = lower(dev, batch, *used, &prepared);
	if (ret) {
		cuda_staging_destroy(dev, own);
		return ret;
	}
	prepared->own_staging = own;
	ret = staging ? 0 : cuda_batch_instantiate(prepared, batch->replay);
	if (ret)
		cuda_batch_destroy(prepared);
	else
		batch->prepared = prepared;
	return ret;
}

void cuda_batch_destroy(struct cuda_batch *prepared)
{
	/* After a sticky error a wait returns at once, even if a host function is still running. */
	while (prepared->on_host)
		sched_yield();
	cuda_exec_put(&prepared->dev->base, prepared->executable);
	cuda_staging_destroy(prepared->dev, prepared->own_staging);
	free(prepared->tables);
	free(prepared);
}
