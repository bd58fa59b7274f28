/* SPDX-License-Identifier: MIT */
/*
 * A hash table of 32-bit values that is read without a lock and may be wrong
 * either way: it can forget an entry, and can return another key's or one that
 * has just been removed. The reader checks what it gets, and has a slower way to
 * look. Writers are serialised by the owner.
 */
#ifndef STORAGE_HINTS_H
#define STORAGE_HINTS_H

#include "core/util.h"

#define HINT_WAYS 8

/* One cache line. An entry is a hash above a value, or 0. */
struct hint_bucket {
	_Atomic uint64_t entries[HINT_WAYS];
};

struct hint_table {
	struct hint_bucket *buckets;
	size_t mask;
	void *allocation;
	struct hint_table *older; /* a reader may still be in it */
};

struct hints {
	struct hint_table *_Atomic table;
	size_t count;
};

/* @value is not 0. */
void hints_add(struct hints *hints, uint32_t hash, uint32_t value);
void hints_remove(struct hints *hints, uint32_t hash, uint32_t value);
void hints_release(struct hints *hints);

/* Returns 0 if it knows none. */
static inline uint32_t hints_find(struct hints *hints, uint32_t hash)
{
	struct hint_table *table = load_acquire(&hints->table);
	uint64_t best = UINT64_MAX;
	struct hint_bucket *bucket;

	if (!table)
		return 0;
	bucket = &table->buckets[hash & table->mask];

	/* A match is left with its value alone. Looking at all beats a branch that is mispredicted. */
#pragma GCC unroll 8
	for (int i = 0; i < HINT_WAYS; i++)
		best = min_u64(best, load_relaxed(&bucket->entries[i]) ^ (uint64_t)hash << 32);
	return best >> 32 ? 0 : best;
}

#endif /* STORAGE_HINTS_H */
