// SPDX-License-Identifier: MIT
/*
 * Two lives overlap if one of them starts during the other, and there is a segment tree for each
 * case. Node 1 is the root, node i has the children 2i and 2i + 1, and time t is leaf @times + t.
 * A node of @starting has the memory of the lives that start in its range. One of @lasting has
 * that of the lives which cover its range, but not its parent's.
 */
#include <string.h>

#include "core/error.h"
#include "pool/occupancy.h"

int taken_init(struct taken *taken, size_t times)
{
	*taken = (struct taken){ times, new_array(2 * times, sizeof(stretches)),
				 new_array(2 * times, sizeof(stretches)) };
	return taken->starting && taken->lasting ? 0 : no_memory();
}

void taken_destroy(struct taken *taken)
{
	for (size_t i = 0; taken->starting && taken->lasting && i < 2 * taken->times; i++) {
		free(taken->starting[i].at);
		free(taken->lasting[i].at);
	}
	free(taken->starting);
	free(taken->lasting);
	free(taken->spare.at);
}

static int insert(stretches *set, struct stretch new)
{
	size_t first = 0, behind = set->count;

	if (vec_reserve(set, set->count + 1))
		return -ENOMEM;
	while (first < behind) {
		size_t middle = (first + behind) / 2;

		if (set->at[middle].end < new.start)
			first = middle + 1;
		else
			behind = middle;
	}
	for (; behind < set->count && set->at[behind].start <= new.end; behind++) {
		new.start = min_u64(new.start, set->at[behind].start);
		new.end = max_u64(new.end, set->at[behind].end);
	}
	memmove(set->at + first + 1, set->at + behind, (set->count - behind) * sizeof(new));
	set->at[first] = new;
	set->count += first + 1 - behind;
	return 0;
}

static int unite(stretches *set, const stretches *other, struct taken *taken)
{
	stretches both, *spare = &taken->spare;
	size_t i = 0, j = 0;

	if (!other->count)
		return 0;
	if (vec_reserve(spare, set->count + other->count))
		return -ENOMEM;
	both = (stretches){ spare->at, 0, spare->room };
	while (i < set->count || j < other->count) {
		bool ours = j == other->count ||
			    (i < set->count && set->at[i].start < other->at[j].start);
		struct stretch next = ours ? set->at[i++] : other->at[j++];

		if (both.count && next.start <= both.at[both.count - 1].end)
			both.at[both.count - 1].end =
				max_u64(both.at[both.count - 1].end, next.end);
		else
			both.at[both.count++] = next;
	}
	taken->steps += i + j;
	*spare = *set;
	*set = both;
	return 0;
}

#define COVER_MAX (2 * 64)

/* The fewest nodes whose ranges make up @life. */
static size_t cover(const struct taken *taken, struct stretch life, size_t nodes[COVER_MAX])
{
	size_t count = 0;

	for (size_t low = taken->times + life.start, high = taken->times + life.end; low < high;
	     low /= 2, high /= 2) {
		if (low % 2)
			nodes[count++] = low++;
		if (high % 2)
			nodes[count++] = --high;
	}
	return count;
}

int taken_add(struct taken *taken, struct stretch life, struct stretch memory)
{
	size_t nodes[COVER_MAX], count = cover(taken, life, nodes);
	int ret = 0;

	for (size_t node = taken->times + life.start; node && !ret; node /= 2)
		ret = insert(&taken->starting[node], memory);
	for (size_t i = 0; i < count && !ret; i++)
		ret = insert(&taken->lasting[nodes[i]], memory);
	return ret;
}

int taken_during(struct taken *taken, struct stretch life, stretches *out)
{
	size_t nodes[COVER_MAX], count = cover(taken, life, nodes);
	int ret = 0;

	out->count = 0;
	for (size_t node = taken->times + life.start; node && !ret; node /= 2)
		ret = unite(out, &taken->lasting[node], taken);
	for (size_t i = 0; i < count && !ret; i++)
		ret = unite(out, &taken->starting[nodes[i]], taken);
	return ret;
}
