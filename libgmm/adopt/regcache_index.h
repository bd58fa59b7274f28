/* SPDX-License-Identifier: MIT */
/*
 * A hash table of 24-bit values, kept small so that it stays in the CPU's cache. It is read without
 * a lock and has both false negatives and false positives: it can drop an entry, and can return
 * another key's or one that has just been removed. The reader verifies the result, and has a slower
 * fallback. The owner serialises writers.
 */
#ifndef ADOPT_REGCACHE_INDEX_H
#define ADOPT_REGCACHE_INDEX_H

#include "core/util.h"

#define REGCACHE_WAYS 8
#define REGCACHE_VALUE_BITS 24

/* An entry is 8 bits of the hash above a value, or 0. */
struct regcache_bucket {
	_Atomic uint32_t entries[REGCACHE_WAYS];
};

struct regcache_table {
	struct regcache_bucket *buckets;
	size_t mask;
	void *allocation;
	struct regcache_table *older; /* a reader may still be in it */
};

struct regcache_index {
	struct regcache_table *_Atomic table;
	size_t count;
};

/* Grows a crowded table. If it returns true the table is empty: add everything again. */
bool regcache_index_grow(struct regcache_index *index);
/* @value is not 0. */
void regcache_index_add(struct regcache_index *index, uint64_t hash, uint32_t value);
void regcache_index_remove(struct regcache_index *index, uint64_t hash, uint32_t value);
void regcache_index_destroy(struct regcache_index *index);

static inline uint32_t regcache_index_entry(uint64_t hash, uint32_t value)
{
	return (uint32_t)(hash >> 56) << REGCACHE_VALUE_BITS | value;
}

/* Returns the least value above @after that may belong to @hash, or 0. Start with 0. */
static inline uint32_t regcache_index_next(struct regcache_index *index, uint64_t hash,
					   uint32_t after)
{
	struct regcache_table *table = load_acquire(&index->table);
	uint32_t least = regcache_index_entry(hash, after) + 1, gap = UINT32_MAX;
	struct regcache_bucket *bucket;

	if (!table)
		return 0;
	bucket = &table->buckets[hash & table->mask];

	/* Looking at every entry is cheaper than a mispredicted branch. */
#pragma GCC unroll 8
	for (int i = 0; i < REGCACHE_WAYS; i++) {
		uint32_t above = load_relaxed(&bucket->entries[i]) - least;

		gap = above < gap ? above : gap;
	}
	return gap < (1U << REGCACHE_VALUE_BITS) - after - 1 ? after + 1 + gap : 0;
}

#endif /* ADOPT_REGCACHE_INDEX_H */
