// SPDX-License-Identifier: MIT
/*
 * Decides which scratch buffers may share memory: A and B may if every use of one precedes every
 * use of the other along the graph's edges.
 *
 * Each stream's operations form a *chain*, so a *vector clock* describes everything that precedes
 * an operation: for each chain, one more than the index of its last operation that does.
 *
 * With one chain, lifetimes in recorded order are exact. With more, the clocks are compared for
 * each pair whose lifetimes overlap. If there are too many pairs, only lifetimes are used, and the
 * smaller of two plans wins: one for all buffers together, or one for each *group*, which is the
 * buffers that the same chains use.
 */
#include <string.h>

#include "graph/graph.h"
#include "pool/planner.h"
#include "pool/pool.h"
#include "storage/id.h"

struct scratch_planner {
	const struct capture *capture;
	size_t chains;
	size_t *clocks; /* one for each operation */
	size_t *successors; /* the next in its chain for each operation, then each chain's first */

	/* For each scratch buffer. */
	size_t *before; /* a clock of what precedes all of its uses */
	size_t *done; /* a clock of its uses */
	struct span *uses; /* from the first to one past the last; empty if it has none */
};

static void compute_clocks(struct scratch_planner *p)
{
	struct op *const *ops = p->capture->ops.at;
	size_t count = p->capture->ops.count, *firsts = p->successors + count;

	for (size_t i = 0; i < count; i++) {
		size_t *clock = &p->clocks[i * p->chains];

		for (size_t j = 0; j < ops[i]->nr_after; j++) {
			size_t before = ops[i]->after[j], chain = ops[before]->chain;

			for (size_t c = 0; c < p->chains; c++)
				clock[c] = max_u64(clock[c], p->clocks[before * p->chains + c]);
			clock[chain] = max_u64(clock[chain], before + 1);
		}
	}

	for (size_t c = 0; c < p->chains; c++)
		firsts[c] = count;
	for (size_t i = count; i--;) {
		p->successors[i] = firsts[ops[i]->chain];
		firsts[ops[i]->chain] = i;
	}
}

static void add_use(struct scratch_planner *p, size_t scratch, size_t op)
{
	size_t *before = &p->before[scratch * p->chains], *clock = &p->clocks[op * p->chains];
	struct span *uses = &p->uses[scratch];

	if (!uses->end) {
		uses->start = op;
		memcpy(before, clock, p->chains * sizeof(*before));
	}
	uses->end = op + 1;
	for (size_t c = 0; c < p->chains; c++)
		before[c] = min_u64(before[c], clock[c]);
	p->done[scratch * p->chains + p->capture->ops.at[op]->chain] = op + 1;
}

static void add_uses(struct scratch_planner *p)
{
	for (size_t i = 0; i < p->capture->ops.count; i++) {
		const struct op *op = p->capture->ops.at[i];

		for (size_t j = 0; j < op->nr_operands; j++) {
			const struct scratch *scratch =
				capture_scratch(p->capture, op->operands[j].tensor.id);

			if (scratch)
				add_use(p, scratch - p->capture->scratch.at, i);
		}
	}
}

static bool precedes(const struct scratch_planner *p, size_t a, size_t b)
{
	for (size_t c = 0; c < p->chains; c++)
		if (p->done[a * p->chains + c] > p->before[b * p->chains + c])
			return false;
	return true;
}

static bool may_share(void *p, const struct planned_buffer *a, const struct planned_buffer *b)
{
	return precedes(p, a->index, b->index) || precedes(p, b->index, a->index);
}

static bool is_used_by(const struct scratch_planner *p, size_t scratch, size_t chain)
{
	return p->done[scratch * p->chains + chain];
}

/*
 * A buffer's lifetime starts at the first operation that may still be running at one of its uses.
 * Within a group, only the group's chains can touch its memory.
 */
static struct planned_buffer buffer_of(const struct scratch_planner *p, size_t scratch,
				       bool within_group)
{
	const size_t *before = &p->before[scratch * p->chains];
	struct planned_buffer buffer = { p->uses[scratch], p->capture->scratch.at[scratch].bytes,
					 .index = scratch };

	for (size_t c = 0; c < p->chains; c++) {
		size_t first = p->successors[before[c] ? before[c] - 1 : p->capture->ops.count + c];

		if (!within_group || is_used_by(p, scratch, c))
			buffer.life.start = min_u64(buffer.life.start, first);
	}
	return buffer;
}

static int by_group(const void *left, const void *right, void *planner)
{
	const struct planned_buffer *a = left, *b = right;
	const struct scratch_planner *p = planner;
	int order = 0;

	for (size_t c = 0; c < p->chains && !order; c++)
		order = is_used_by(p, a->index, c) - is_used_by(p, b->index, c);
	return order;
}

/* Plans each group in an address range of its own. */
static int plan_groups(struct scratch_planner *p, struct planned_buffer *buffers, size_t count,
		       uint64_t *total)
{
	for (size_t i = 0; i < count; i++)
		buffers[i] = buffer_of(p, buffers[i].index, true);
	qsort_r(buffers, count, sizeof(*buffers), by_group, p);

	*total = 0;
	for (size_t first = 0, end = 0; first < count; first = end) {
		uint64_t base = align_up(*total, POOL_ALIGN), bytes;
		int ret;

		while (end < count && !by_group(&buffers[first], &buffers[end], p))
			end++;
		ret = planner_place_quickly(buffers + first, end - first, &bytes);
		if (ret)
			return ret;
		for (size_t i = first; i < end; i++)
			buffers[i].offset += base;
		*total = base + bytes;
		if (*total > POOL_MAX_SIZE)
			return fail(-ENOMEM, "no address space is that large");
	}
	return 0;
}

static void copy_offsets(struct scratch_plan *plan, const struct planned_buffer *buffers,
			 size_t count)
{
	for (size_t i = 0; i < count; i++)
		plan->offsets[buffers[i].index] = buffers[i].offset;
}

static int plan_buffers(struct scratch_planner *p, struct planned_buffer *buffers, size_t count,
			struct scratch_plan *plan, uint64_t *total)
{
	int ret = p->chains > 1 ? planner_place(buffers, count, may_share, p, total) :
				  planner_place_quickly(buffers, count, total);
	bool too_many_pairs = ret == PLANNER_GAVE_UP;
	uint64_t in_groups;

	if (too_many_pairs)
		ret = planner_place_quickly(buffers, count, total);
	copy_offsets(plan, buffers, count);
	if (ret || !too_many_pairs)
		return ret;

	ret = plan_groups(p, buffers, count, &in_groups);
	if (!ret && in_groups < *total) {
		*total = in_groups;
		copy_offsets(plan, buffers, count);
	}
	return ret;
}

static int plan_place(struct scratch_planner *p, enum gmm_place place, struct scratch_plan *plan)
{
	struct planned_buffer *buffers = new_array(p->capture->scratch.count, sizeof(*buffers));
	size_t count = 0;
	int ret;

	if (!buffers)
		return no_memory();
	for (size_t i = 0; i < p->capture->scratch.count; i++)
		if (p->uses[i].end && scratch_place(p->capture->scratch.at[i].id) == place)
			buffers[count++] = buffer_of(p, i, false);

	plan->used[place] = count;
	ret = plan_buffers(p, buffers, count, plan, &plan->bytes[place]);
	free(buffers);
	return ret;
}

static int find_peak(const struct scratch_planner *p, uint64_t *peak)
{
	uint64_t *changes = new_array(p->capture->ops.count + 1, sizeof(*changes)), live = 0;

	if (!changes)
		return no_memory();
	for (size_t i = 0; i < p->capture->scratch.count; i++) {
		changes[p->uses[i].start] += p->capture->scratch.at[i].bytes;
		changes[p->uses[i].end] -= p->capture->scratch.at[i].bytes;
	}
	for (size_t i = 0; i < p->capture->ops.count; i++) {
		live += changes[i];
		*peak = max_u64(*peak, live);
	}
	free(changes);
	return 0;
}

int graph_plan_scratch(const struct capture *capture, struct scratch_plan *plan)
{
	size_t count = capture->scratch.count, chains = capture->members.count;
	struct scratch_planner p = { capture, chains };
	int ret;

	if (!count)
		return 0;
	p.clocks = new_array(capture->ops.count, chains * sizeof(size_t));
	p.successors = new_array(capture->ops.count + chains, sizeof(size_t));
	p.before = new_array(count, chains * sizeof(size_t));
	p.done = new_array(count, chains * sizeof(size_t));
	p.uses = new_array(count, sizeof(*p.uses));
	plan->offsets = new_array(count, sizeof(*plan->offsets));

	if (p.clocks && p.successors && p.before && p.done && p.uses && plan->offsets) {
		compute_clocks(&p);
		add_uses(&p);
		ret = plan_place(&p, GMM_HOST, plan) ?: plan_place(&p, GMM_DEVICE, plan);
		if (!ret)
			ret = find_peak(&p, &plan->peak);
	} else {
		ret = no_memory();
	}
	free(p.clocks);
	free(p.successors);
	free(p.before);
	free(p.done);
	free(p.uses);
	return ret;
}
