// SPDX-License-Identifier: MIT
#include "core/table_alloc.h"
#include "core/lossy_index.h"

#define FIRST_BUCKETS 64

/* At an average of 3.5 to a bucket, about one entry in 250 finds its own full. */
static bool is_crowded(const struct lossy_index *index, const struct lossy_table *table)
{
	return 2 * index->count >= 7 * (table->mask + 1);
}

bool lossy_index_grow(struct lossy_index *index)
{
	struct lossy_table *old = index->table, *table;
	size_t size = old ? 2 * (old->mask + 1) : FIRST_BUCKETS;

	if (old && !is_crowded(index, old))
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
	index->count = 0;
	store_release(&index->table, table);
	return true;
}

void lossy_index_clear_if_crowded(struct lossy_index *index)
{
	struct lossy_table *table = index->table;

	if (!table || !is_crowded(index, table))
		return;
	for (size_t bucket = 0; bucket <= table->mask; bucket++)
		for (int i = 0; i < LOSSY_INDEX_WAYS; i++)
			store_relaxed(&table->buckets[bucket].entries[i], 0);
	index->count = 0;
}

/* Returns whether the bucket had an entry equal to @old. */
static bool replace(struct lossy_index *index, uint64_t hash, uint32_t old, uint32_t new)
{
	struct lossy_table *table = index->table;

	for (int i = 0; table && i < LOSSY_INDEX_WAYS; i++) {
		_Atomic uint32_t *entry = &table->buckets[hash & table->mask].entries[i];

		if (load_relaxed(entry) == old) {
			store_relaxed(entry, new);
			return true;
		}
	}
	return false;
}

void lossy_index_add(struct lossy_index *index, uint64_t hash, uint32_t value)
{
	index->count += replace(index, hash, 0, lossy_index_entry(hash, value));
}

void lossy_index_remove(struct lossy_index *index, uint64_t hash, uint32_t value)
{
	index->count -= replace(index, hash, lossy_index_entry(hash, value), 0);
}

void lossy_index_destroy(struct lossy_index *index)
{
	struct lossy_table *table = index->table;

	while (table) {
		struct lossy_table *older = table->older;

		free(table->allocation);
		free(table);
		table = older;
	}
}
