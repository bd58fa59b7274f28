// SPDX-License-Identifier: MIT
#include "core/memory.h"
#include "storage/hints.h"

#define FIRST_BUCKETS 32
/* At this average, about one entry in 500 finds its bucket full. */
#define MOST_PER_BUCKET 3

static uint64_t entry_of(uint32_t hash, uint32_t value)
{
	return (uint64_t)hash << 32 | value;
}

/* Returns whether the table has gained an entry, rather than exchanged one. */
static bool put(struct hint_table *table, uint64_t entry)
{
	struct hint_bucket *bucket = &table->buckets[entry >> 32 & table->mask];

	for (int i = 0; i < HINT_WAYS; i++) {
		if (!load_relaxed(&bucket->entries[i])) {
			store_relaxed(&bucket->entries[i], entry);
			return true;
		}
	}
	store_relaxed(&bucket->entries[hash_u64(entry) % HINT_WAYS], entry);
	return false;
}

static void grow(struct hints *hints, struct hint_table *old)
{
	size_t size = old ? 2 * (old->mask + 1) : FIRST_BUCKETS;
	struct hint_table *table = malloc(sizeof(*table));

	if (!table)
		return;
	table->buckets = calloc_table(size * sizeof(*table->buckets), &table->allocation);
	if (!table->buckets) {
		free(table);
		return;
	}
	table->mask = size - 1;
	table->older = old;
	for (size_t i = 0; old && i <= old->mask; i++)
		for (int way = 0; way < HINT_WAYS; way++)
			if (old->buckets[i].entries[way])
				put(table, old->buckets[i].entries[way]);
	store_release(&hints->table, table);
}

void hints_add(struct hints *hints, uint32_t hash, uint32_t value)
{
	struct hint_table *table = hints->table;

	if (!table || hints->count > MOST_PER_BUCKET * table->mask)
		grow(hints, table);
	if (hints->table)
		hints->count += put(hints->table, entry_of(hash, value));
}

void hints_remove(struct hints *hints, uint32_t hash, uint32_t value)
{
	struct hint_table *table = hints->table;

	for (int i = 0; table && i < HINT_WAYS; i++) {
		_Atomic uint64_t *entry = &table->buckets[hash & table->mask].entries[i];

		if (*entry == entry_of(hash, value)) {
			store_relaxed(entry, 0);
			hints->count--;
		}
	}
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
