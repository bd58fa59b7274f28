// SPDX-License-Identifier: MIT
/*
 * Two lifetimes overlap if one starts during the other, and there is a segment tree for each case.
 * Node 1 is the root, node i has the children 2i and 2i + 1, and time t is leaf @times + t. A node
 * of @starting has the memory of the lifetimes that start in its range. A node of @lasting has that
 * of the lifetimes that cover its range, but not its parent's.
 */
#include <string.h>

#include "core/error.h"
#include "pool/occupancy.h"

int occupancy_init(struct occupancy *occupancy, size_t times)
{
	*occupancy = (struct occupancy){ times, new_array(2 * times, sizeof(interval_set)),
					 new_array(2 * times, sizeof(interval_set)) };
	return occupancy->starting && occupancy->lasting ? 0 : no_memory();
}

void occupancy_destroy(struct occupancy *occupancy)
{
	for (size_t i = 0; occupancy->starting && occupancy->lasting && i < 2 * occupancy->times;
	     i++) {
		free(occupancy->starting[i].at);
		free(occupancy->lasting[i].at);
	}
	free(occupancy->starting);
	free(occupancy->lasting);
	free(occupancy->spare.at);
}

static int insert(interval_set *set, struct interval new)
{
	size_t first = first_index(i, set->count, set->at[i].end >= new.start), past = first;

	if (vec_reserve(set, set->count + 1))
		return -ENOMEM;
	for (; past < set->count && set->at[past].start <= new.end; past++) {
		new.start = min_u64(new.start, set->at[past].start);
		new.end = max_u64(new.end, set->at[past].end);
	}
	memmove(set->at + first + 1, set->at + past, (set->count - past) * sizeof(new));
	set->at[first] = new;
	set->count += first + 1 - past;
	return 0;
}

static int merge_sets(interval_set *set, const interval_set *other, struct occupancy *occupancy)
{
	interval_set both, *spare = &occupancy->spare;
	size_t i = 0, j = 0;

	if (!other->count)
		return 0;
	if (vec_reserve(spare, set->count + other->count))
		return -ENOMEM;
	both = (interval_set){ spare->at, 0, spare->capacity };
	while (i < set->count || j < other->count) {
		bool ours = j == other->count ||
			    (i < set->count && set->at[i].start < other->at[j].start);
		struct interval next = ours ? set->at[i++] : other->at[j++];

		if (both.count && next.start <= both.at[both.count - 1].end)
			both.at[both.count - 1].end =
				max_u64(both.at[both.count - 1].end, next.end);
		else
			both.at[both.count++] = next;
	}
	occupancy->steps += i + j;
	*spare = *set;
	*set = both;
	return 0;
}

#define COVER_MAX (2 * 64)

/* Finds the fewest nodes whose ranges make up @life. */
static size_t cover(const struct occupancy *occupancy, struct interval life,
		    size_t nodes[COVER_MAX])
{
	size_t count = 0;

	for (size_t low = occupancy->times + life.start, high = occupancy->times + life.end;
	     low < high; low /= 2, high /= 2) {
		if (low % 2)
			nodes[count++] = low++;
		if (high % 2)
			nodes[count++] = --high;
	}
	return count;
}

int occupancy_add(struct occupancy *occupancy, struct interval life, struct interval memory)
{
	size_t nodes[COVER_MAX], count = cover(occupancy, life, nodes);
	int ret = 0;

	for (size_t node = occupancy->times + life.start; node && !ret; node /= 2)
		ret = insert(&occupancy->starting[node], memory);
	for (size_t i = 0; i < count && !ret; i++)
		ret = insert(&occupancy->lasting[nodes[i]], memory);
	return ret;
}

int occupancy_during(struct occupancy *occupancy, struct interval life, interval_set *out)
{
	size_t nodes[COVER_MAX], count = cover(occupancy, life, nodes);
	int ret = 0;

	out->count = 0;
	for (size_t node = occupancy->times + life.start; node && !ret; node /= 2)
		ret = merge_sets(out, &occupancy->lasting[node], occupancy);
	for (size_t i = 0; i < count && !ret; i++)
		ret = merge_sets(out, &occupancy->starting[nodes[i]], occupancy);
	return ret;
}
