// SPDX-License-Identifier: MIT
#include "core/memory.h"
#include "storage/hints.h"

#define FIRST_SIZE 256

/* Returns whether it took an unused slot, rather than another entry's. */
static bool put(struct hint_table *table, uint64_t hash, void *value)
{
	struct hint *hint = NULL;
	bool unused = false;

	for (size_t i = 0; i < HINT_PROBES && !unused; i++) {
		hint = &table->slots[(hash + i) & table->mask];
		unused = !load_relaxed(&hint->hash);
	}
	store_release(&hint->value, value);
	store_release(&hint->hash, hash);
	return unused;
}

static void grow(struct hints *hints, struct hint_table *old)
{
	size_t size = old ? 2 * (old->mask + 1) : FIRST_SIZE;
	struct hint_table *table = malloc(sizeof(*table));

	if (!table)
		return;
	table->slots = calloc_table(size * sizeof(struct hint), &table->allocation);
	if (!table->slots) {
		free(table);
		return;
	}
	table->mask = size - 1;
	table->older = old;
	hints->count = 0;
	for (size_t i = 0; old && i <= old->mask; i++)
		if (old->slots[i].hash)
			hints->count += put(table, old->slots[i].hash, old->slots[i].value);
	store_release(&hints->table, table);
}

void hints_add(struct hints *hints, uint64_t hash, void *value)
{
	struct hint_table *table = hints->table;

	if (!table || hints->count > table->mask / 2)
		grow(hints, table);
	if (hints->table)
		hints->count += put(hints->table, hash, value);
}

void hints_remove(struct hints *hints, uint64_t hash, const void *value)
{
	struct hint_table *table = hints->table;

	for (size_t i = 0; table && i < HINT_PROBES; i++) {
		struct hint *hint = &table->slots[(hash + i) & table->mask];

		if (hint->hash == hash && hint->value == value) {
			store_release(&hint->hash, 0);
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
