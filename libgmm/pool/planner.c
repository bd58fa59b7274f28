// SPDX-License-Identifier: MIT
/*
 * Greedy by size: the largest buffer is placed first, and each goes into the smallest gap that
 * earlier ones leave during its lifetime. The occupied memory is looked up by time, unless the
 * caller allows some buffers to alias: then each overlapping pair must be compared.
 *
 * Look-ups by time slow down as the memory fragments. When they have used up their step budget, the
 * remaining buffers go into a new layer, above all that is placed.
 */
#include "pool/planner.h"
#include "pool/pool.h"
#include "pool/occupancy.h"

/* The step budget. The first layer has that of all buffers, a later one that of its own. */
struct planner_effort {
	uint64_t steps_free, steps_each;
};

static const struct planner_effort thorough = { 1 << 28, 4096 }, quick = { 1 << 24, 1024 };
/* Here a step is one call of may_alias(), which takes far longer. */
static const struct planner_effort pairwise = { 1 << 21, 64 };

struct planner_state {
	const struct planner_effort *effort;
	may_alias_fn may_alias;
	void *arg;
	struct span *placed; /* with @may_alias */
	uint64_t comparisons;
	struct occupancy by_time; /* without it; its times are indexes into @starts */
	uint64_t *starts;
	uint64_t floor, steps_allowed; /* of the layer; @by_time counts from @floor */
	interval_set occupied; /* during the lifetime of the current buffer */
};

static int by_falling_size(const void *left, const void *right)
{
	const struct planned_buffer *a = left, *b = right;

	return a->bytes != b->bytes ? compare(b->bytes, a->bytes) : compare(a->index, b->index);
}

static struct interval memory_of(const struct planned_buffer *buffer)
{
	return (struct interval){ buffer->offset, buffer->offset + pool_rounded(buffer->bytes) };
}

static int find_conflicts(struct planner_state *p, const struct planned_buffer *buffer)
{
	struct span *life;

	p->occupied.count = 0;
	span_for_each(life, p->placed, buffer->life.start, buffer->life.end) {
		const struct planned_buffer *other =
			container_of(life, struct planned_buffer, life);

		if (++p->comparisons > p->steps_allowed)
			return PLANNER_GAVE_UP;
		if (!p->may_alias(p->arg, buffer, other) &&
		    vec_push(&p->occupied, memory_of(other)))
			return -ENOMEM;
	}
	vec_sort(&p->occupied, by_first_u64);
	return 0;
}

static uint64_t best_gap(const struct planner_state *p, uint64_t bytes)
{
	uint64_t reached = 0, best = 0, least = UINT64_MAX;

	for (size_t i = 0; i < p->occupied.count; i++) {
		const struct interval *next = &p->occupied.at[i];

		if (next->start >= reached + bytes && next->start - reached < least) {
			best = reached;
			least = next->start - reached;
		}
		reached = max_u64(reached, next->end);
	}
	return least == UINT64_MAX ? reached : best;
}

static int place_pairwise(struct planner_state *p, struct planned_buffer *buffer)
{
	int ret = find_conflicts(p, buffer);

	buffer->offset = best_gap(p, buffer->bytes);
	span_insert(&p->placed, &buffer->life);
	return ret;
}

/* Lifetimes that overlap do so at the start of one, so no other time matters. */
static int list_starts(struct planner_state *p, const struct planned_buffer *buffers, size_t count)
{
	p->starts = new_array(count, sizeof(*p->starts));
	if (!p->starts)
		return no_memory();
	for (size_t i = 0; i < count; i++)
		p->starts[i] = buffers[i].life.start;
	qsort(p->starts, count, sizeof(*p->starts), by_first_u64);
	return occupancy_init(&p->by_time, count);
}

static int start_layer(struct planner_state *p, uint64_t total)
{
	const size_t times = p->by_time.times;

	p->floor = pool_rounded(total);
	p->steps_allowed = times; /* so that starting layers costs no more than filling them */
	occupancy_destroy(&p->by_time);
	return occupancy_init(&p->by_time, times);
}

static size_t starts_before(const struct planner_state *p, uint64_t time)
{
	return first_index(i, p->by_time.times, p->starts[i] >= time);
}

static int place_by_time(struct planner_state *p, struct planned_buffer *buffer, uint64_t total)
{
	const struct interval life = { starts_before(p, buffer->life.start),
				       starts_before(p, buffer->life.end) };
	int ret = p->by_time.steps > p->steps_allowed ? start_layer(p, total) : 0;

	if (!ret)
		ret = occupancy_during(&p->by_time, life, &p->occupied);
	if (ret)
		return ret;
	if (p->floor)
		p->steps_allowed += p->effort->steps_each;
	buffer->offset = best_gap(p, buffer->bytes);
	ret = occupancy_add(&p->by_time, life, memory_of(buffer));
	buffer->offset += p->floor;
	return ret;
}

static int place_all(struct planner_state *p, struct planned_buffer *buffers, size_t count,
		     uint64_t *total)
{
	int ret = p->may_alias ? 0 : list_starts(p, buffers, count);

	*total = 0;
	p->steps_allowed = p->effort->steps_free + p->effort->steps_each * count;
	qsort(buffers, count, sizeof(*buffers), by_falling_size);
	for (struct planned_buffer *buffer = buffers; buffer < buffers + count && !ret; buffer++) {
		ret = p->may_alias ? place_pairwise(p, buffer) : place_by_time(p, buffer, *total);
		*total = max_u64(*total, buffer->offset + buffer->bytes);
		if (*total > POOL_MAX_SIZE)
			ret = fail(-ENOMEM, "no address space is that large");
	}
	occupancy_destroy(&p->by_time);
	free(p->starts);
	free(p->occupied.at);
	return ret;
}

int planner_place(struct planned_buffer *buffers, size_t count, may_alias_fn may_alias, void *arg,
		  uint64_t *total)
{
	struct planner_state p = { may_alias ? &pairwise : &thorough, may_alias, arg };
	int ret = place_all(&p, buffers, count, total);

	return !ret && p.floor ? PLANNER_USED_LAYERS : ret;
}

int planner_place_quickly(struct planned_buffer *buffers, size_t count, uint64_t *total)
{
	return place_all(&(struct planner_state){ &quick }, buffers, count, total);
}
