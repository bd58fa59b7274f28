// SPDX-License-Identifier: MIT
/*
 * Decides which scratch may share memory: A and B may, if every use of one comes
 * before every use of the other along the graph's edges.
 *
 * Each stream's operations are a *chain*, so all that precedes an operation is told
 * by a *clock*: for each chain, the index behind the last of it that does.
 *
 * With one chain, lives in time say it all. With more, each pair whose lives overlap is asked
 * about. If there are too many pairs, lives have to do, and the smaller of two plans is taken:
 * one for all scratch, or one for each *group*, the scratch that the same chains use.
 */
#include <string.h>

#include "graph/scratch_plan.h"
#include "storage/id.h"
#include "pool/planner.h"
#include "pool/pool.h"

struct planner {
	const struct capture *capture;
	size_t chains;
	size_t *clocks; /* one for each operation */
	size_t *successors; /* the next in its chain for each operation, then each chain's first */

	/* For each scratch. */
	size_t *born; /* a clock of what precedes all of its uses */
	size_t *done; /* a clock of its uses */
	struct span *uses; /* from the first to behind the last; empty if it has none */
};

static void wind_clocks(struct planner *p)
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

static void note_use(struct planner *p, size_t scratch, size_t op)
{
	size_t *born = &p->born[scratch * p->chains], *clock = &p->clocks[op * p->chains];
	struct span *uses = &p->uses[scratch];

	if (!uses->end) {
		uses->start = op;
		memcpy(born, clock, p->chains * sizeof(*born));
	}
	uses->end = op + 1;
	for (size_t c = 0; c < p->chains; c++)
		born[c] = min_u64(born[c], clock[c]);
	p->done[scratch * p->chains + p->capture->ops.at[op]->chain] = op + 1;
}

static void note_uses(struct planner *p)
{
	for (size_t i = 0; i < p->capture->ops.count; i++) {
		const struct op *op = p->capture->ops.at[i];

		for (size_t j = 0; j < op->nr_operands; j++) {
			const struct scratch *scratch =
				capture_scratch(p->capture, op->operands[j].tensor.id);

			if (scratch)
				note_use(p, scratch - p->capture->scratch.at, i);
		}
	}
}

static bool precedes(const struct planner *p, size_t a, size_t b)
{
	for (size_t c = 0; c < p->chains; c++)
		if (p->done[a * p->chains + c] > p->born[b * p->chains + c])
			return false;
	return true;
}

static bool apart(void *p, const struct planned_buffer *a, const struct planned_buffer *b)
{
	return precedes(p, a->index, b->index) || precedes(p, b->index, a->index);
}

static bool is_used_by(const struct planner *p, size_t scratch, size_t chain)
{
	return p->done[scratch * p->chains + chain];
}

/*
 * Its life starts at the first operation that may still be running at one of its uses.
 * Within its group, only the group's chains can touch its memory.
 */
static struct planned_buffer parcel_of(const struct planner *p, size_t scratch, bool within_group)
{
	const size_t *born = &p->born[scratch * p->chains];
	struct planned_buffer parcel = { p->uses[scratch], p->capture->scratch.at[scratch].bytes,
					 .index = scratch };

	for (size_t c = 0; c < p->chains; c++) {
		size_t first = p->successors[born[c] ? born[c] - 1 : p->capture->ops.count + c];

		if (!within_group || is_used_by(p, scratch, c))
			parcel.life.start = min_u64(parcel.life.start, first);
	}
	return parcel;
}

static int by_group(const void *left, const void *right, void *planner)
{
	const struct planned_buffer *a = left, *b = right;
	const struct planner *p = planner;
	int order = 0;

	for (size_t c = 0; c < p->chains && !order; c++)
		order = is_used_by(p, a->index, c) - is_used_by(p, b->index, c);
	return order;
}

/* Gives each group a stretch of its own. */
static int pack_groups(struct planner *p, struct planned_buffer *parcels, size_t count,
		       uint64_t *total)
{
	for (size_t i = 0; i < count; i++)
		parcels[i] = parcel_of(p, parcels[i].index, true);
	qsort_r(parcels, count, sizeof(*parcels), by_group, p);

	*total = 0;
	for (size_t first = 0, end = 0; first < count; first = end) {
		uint64_t base = align_up(*total, POOL_ALIGN), bytes;
		int ret;

		while (end < count && !by_group(&parcels[first], &parcels[end], p))
			end++;
		ret = planner_place_quickly(parcels + first, end - first, &bytes);
		if (ret)
			return ret;
		for (size_t i = first; i < end; i++)
			parcels[i].offset += base;
		*total = base + bytes;
		if (*total > POOL_MAX_SIZE)
			return fail(-ENOMEM, "no address space is that large");
	}
	return 0;
}

static void keep_offsets(struct scratch_plan *plan, const struct planned_buffer *parcels,
			 size_t count)
{
	for (size_t i = 0; i < count; i++)
		plan->offsets[parcels[i].index] = parcels[i].offset;
}

static int pack_parcels(struct planner *p, struct planned_buffer *parcels, size_t count,
			struct scratch_plan *plan, uint64_t *total)
{
	int ret = p->chains > 1 ? planner_place(parcels, count, apart, p, total) :
				  planner_place_quickly(parcels, count, total);
	bool gave_up = ret == PLANNER_GAVE_UP;
	uint64_t in_groups;

	if (gave_up)
		ret = planner_place_quickly(parcels, count, total);
	keep_offsets(plan, parcels, count);
	if (ret || !gave_up)
		return ret;

	ret = pack_groups(p, parcels, count, &in_groups);
	if (!ret && in_groups < *total) {
		*total = in_groups;
		keep_offsets(plan, parcels, count);
	}
	return ret;
}

static int pack_place(struct planner *p, enum gmm_place place, struct scratch_plan *plan)
{
	struct planned_buffer *parcels = new_array(p->capture->scratch.count, sizeof(*parcels));
	size_t count = 0;
	int ret;

	if (!parcels)
		return no_memory();
	for (size_t i = 0; i < p->capture->scratch.count; i++)
		if (p->uses[i].end && scratch_place(p->capture->scratch.at[i].id) == place)
			parcels[count++] = parcel_of(p, i, false);

	plan->used[place] = count;
	ret = pack_parcels(p, parcels, count, plan, &plan->bytes[place]);
	free(parcels);
	return ret;
}

static int find_peak(const struct planner *p, uint64_t *peak)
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

int scratch_plan(const struct capture *capture, struct scratch_plan *plan)
{
	size_t count = capture->scratch.count, chains = capture->members.count;
	struct planner p = { capture, chains };
	int ret;

	if (!count)
		return 0;
	p.clocks = new_array(capture->ops.count, chains * sizeof(size_t));
	p.successors = new_array(capture->ops.count + chains, sizeof(size_t));
	p.born = new_array(count, chains * sizeof(size_t));
	p.done = new_array(count, chains * sizeof(size_t));
	p.uses = new_array(count, sizeof(*p.uses));
	plan->offsets = new_array(count, sizeof(*plan->offsets));

	if (p.clocks && p.successors && p.born && p.done && p.uses && plan->offsets) {
		wind_clocks(&p);
		note_uses(&p);
		ret = pack_place(&p, GMM_HOST, plan)	       ?:
			      pack_place(&p, GMM_DEVICE, plan) ?:
								 find_peak(&p, &plan->peak);
	} else {
		ret = no_memory();
	}
	free(p.clocks);
	free(p.successors);
	free(p.born);
	free(p.done);
	free(p.uses);
	return ret;
}
