// SPDX-License-Identifier: MIT
/*
 * Resolves a list of casts into the fewest commands that give the same result as running in order.
 */
#include <string.h>

#include "stream/job.h"

struct cast_range {
	uint64_t start, end; /* @start is first, for by_first_u64() */
	bool write;
};

struct cast_plan {
	size_t count; /* of casts that have elements */
	struct cast *casts;
	bool *on_cpu;
	struct cast_range *ranges; /* two for each */
};

/* Adds a dimension, keeping the destination's strides in descending order. */
static void add_dim(struct cast *c, uint64_t size, uint64_t dst_stride, uint64_t src_stride)
{
	unsigned int at = c->ndim++;

	for (; at && c->dst_strides[at - 1] < dst_stride; at--) {
		c->shape[at] = c->shape[at - 1];
		c->dst_strides[at] = c->dst_strides[at - 1];
		c->src_strides[at] = c->src_strides[at - 1];
	}
	c->shape[at] = size;
	c->dst_strides[at] = dst_stride;
	c->src_strides[at] = src_stride;
}

static void merge_dims(struct cast *c)
{
	unsigned int last = 0;

	for (unsigned int i = 1; i < c->ndim; i++) {
		if (c->dst_strides[last] == c->dst_strides[i] * c->shape[i] &&
		    c->src_strides[last] == c->src_strides[i] * c->shape[i])
			c->shape[last] *= c->shape[i];
		else
			c->shape[++last] = c->shape[i];
		c->dst_strides[last] = c->dst_strides[i];
		c->src_strides[last] = c->src_strides[i];
	}
	c->ndim = last + 1;
}

static void set_layout(struct cast *c, const struct gmm_tensor *dst, const struct gmm_tensor *src)
{
	c->to = dst->dtype;
	c->from = src->dtype;
	c->count = 1;
	for (uint32_t i = 0; i < dst->ndim; i++) {
		c->count *= dst->shape[i];
		if (dst->shape[i] > 1)
			add_dim(c, dst->shape[i], dst->strides[i], src->strides[i]);
	}
	if (!c->ndim)
		add_dim(c, 1, 1, 1);
	merge_dims(c);
}

static struct cast_range range_of(const struct resolved_operand *resolved,
				  const struct operand *operand)
{
	uint64_t start = (uintptr_t)resolved->addr;

	return (struct cast_range){ start, start + operand->extent, operand->write };
}

static int add_pair(struct cast_plan *plan, struct job *job, const struct op *op, size_t index,
		    const struct gmm_tensor *bindings)
{
	const struct operand *to = &op->operands[index], *from = to + 1;
	struct cast *c = &plan->casts[plan->count];
	struct resolved_operand dst, src;
	uint32_t flags;
	int ret = job_resolve_pair(job, op, index, bindings, &dst, &src);

	if (ret)
		return ret;
	plan->on_cpu[plan->count] = storage_memory(dst.storage) != MEMORY_DEVICE;
	if (plan->on_cpu[plan->count] != (storage_memory(src.storage) != MEMORY_DEVICE))
		return fail(-EXDEV, "%s and %s are in different places; copy one of them first",
			    name_of(job->gmm, src.storage->id), name_of(job->gmm, dst.storage->id));
	if (!to->extent)
		return 0;

	memcpy(&flags, op->args, sizeof(flags));
	*c = (struct cast){ dst.addr, src.addr, .saturate = flags & GMM_CAST_SATURATE };
	set_layout(c, &to->tensor, &from->tensor);
	plan->ranges[2 * plan->count] = range_of(&dst, to);
	plan->ranges[2 * plan->count++ + 1] = range_of(&src, from);
	return 0;
}

static bool order_matters(struct cast_plan *plan)
{
	uint64_t reached = 0, written = 0;

	qsort(plan->ranges, 2 * plan->count, sizeof(*plan->ranges), by_first_u64);
	for (struct cast_range *s = plan->ranges; s < plan->ranges + 2 * plan->count; s++) {
		if (s->start < (s->write ? reached : written))
			return true;
		reached = max_u64(reached, s->end);
		if (s->write)
			written = max_u64(written, s->end);
	}
	return false;
}

/* Adds one command for those of casts [@begin, @end) that are in one place, if there are any. */
static int add_command(struct job *job, const struct cast_plan *plan, size_t begin, size_t end,
		       bool on_cpu)
{
	struct command c = { COMMAND_CAST, .cast.on_cpu = on_cpu };
	int ret;

	for (size_t i = begin; i < end; i++) {
		if (plan->on_cpu[i] != on_cpu)
			continue;
		if (!c.cast.each)
			c.cast.each = malloc((end - i) * sizeof(*c.cast.each));
		if (!c.cast.each)
			return no_memory();
		c.cast.each[c.cast.nr++] = plan->casts[i];
		c.count += plan->casts[i].count;
	}
	ret = c.cast.nr ? vec_push(&job->commands, c) : 0;
	if (ret)
		free(c.cast.each);
	return ret;
}

int job_add_casts(struct job *job, const struct op *op, const struct gmm_tensor *bindings)
{
	size_t pairs = op->nr_operands / 2, step;
	struct cast_plan plan = { 0, new_array(pairs, sizeof(*plan.casts)),
				  new_array(pairs, sizeof(*plan.on_cpu)),
				  new_array(2 * pairs, sizeof(*plan.ranges)) };
	int ret = plan.casts && plan.on_cpu && plan.ranges ? 0 : no_memory();

	for (size_t i = 0; i < pairs && !ret; i++)
		ret = add_pair(&plan, job, op, 2 * i, bindings);

	step = !ret && order_matters(&plan) ? 1 : plan.count;
	for (size_t i = 0; i < plan.count && !ret; i += step) {
		ret = add_command(job, &plan, i, i + step, false);
		if (!ret)
			ret = add_command(job, &plan, i, i + step, true);
	}
	free(plan.casts);
	free(plan.on_cpu);
	free(plan.ranges);
	return ret;
}
