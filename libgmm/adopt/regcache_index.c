// SPDX-License-Identifier: MIT
#include "core/table_alloc.h"
#include "adopt/regcache_index.h"

#define FIRST_BUCKETS 64

/* At an average of 3.5 to a bucket, about one entry in 250 finds its own full. */
static bool crowded(const struct hints *hints, const struct hint_table *table)
{
	return 2 * hints->count >= 7 * (table->mask + 1);
}

bool hints_make_room(struct hints *hints)
{
	struct hint_table *old = hints->table, *table;
	size_t size = old ? 2 * (old->mask + 1) : FIRST_BUCKETS;

	if (old && !crowded(hints, old))
		return false;
	table = malloc(sizeof(*table));
	if (!table)
		return false;
	table->buckets = table_alloc_zeroed(size * sizeof(*table->buckets), &table->allocation);
	if (!table->buckets) {
		free(table);
		return false;
	}
	table->mask = size - 1;
	table->older = old;
	hints->count = 0;
	store_release(&hints->table, table);
	return true;
}

/* Returns whether the bucket had an entry equal to @old. */
static bool replace(struct hints *hints, uint64_t hash, uint32_t old, uint32_t new)
{
	struct hint_table *table = hints->table;

	for (int i = 0; table && i < HINT_WAYS; i++) {
		_Atomic uint32_t *entry = &table->buckets[hash & table->mask].entries[i];

		if (load_relaxed(entry) == old) {
			store_relaxed(entry, new);
			return true;
		}
	}
	return false;
}

void hints_add(struct hints *hints, uint64_t hash, uint32_t value)
{
	hints->count += replace(hints, hash, 0, hint_entry(hash, value));
}

void hints_remove(struct hints *hints, uint64_t hash, uint32_t value)
{
	hints->count -= replace(hints, hash, hint_entry(hash, value), 0);
}

void hints_release(struct hints *hints)
{
	struct hint_table *table = hints->table;

	while (table) {
		struct hint_table *older = table->older;

		free(table->allocation);
		free(table);
		table = older;
	}
}
