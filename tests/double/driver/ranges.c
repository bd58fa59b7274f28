// SPDX-License-Identifier: GPL-2.0
/* Sets of address ranges, as sorted arrays of pointers. */
#include <string.h>

#include "driver.h"

/* Returns the index of the first range that ends after @address. */
static size_t first_after(const struct ranges *set, uintptr_t address)
{
	size_t low = 0, high = set->count;

	while (low < high) {
		size_t middle = low + (high - low) / 2;

		if (set->at[middle]->end > address)
			high = middle;
		else
			low = middle + 1;
	}
	return low;
}

/* Returns the lowest range that overlaps the given one, or NULL. @size must not be 0. */
struct range *ranges_find(const struct ranges *set, uintptr_t start, size_t size)
{
	size_t i = first_after(set, start);

	return i < set->count && range_overlaps(set->at[i], start, size) ? set->at[i] : NULL;
}

void ranges_add(struct ranges *set, struct range *range)
{
	size_t i = first_after(set, range->start);

	set->at = xgrow(set->at, set->count, sizeof(struct range *));
	memmove(&set->at[i + 1], &set->at[i], (set->count++ - i) * sizeof(struct range *));
	set->at[i] = range;
}

void ranges_remove(struct ranges *set, const struct range *range)
{
	size_t i = first_after(set, range->start);

	memmove(&set->at[i], &set->at[i + 1], (--set->count - i) * sizeof(struct range *));
}
