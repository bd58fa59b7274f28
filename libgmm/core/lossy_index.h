/* SPDX-License-Identifier: MIT */
/*
 * A hash table of 24-bit values, kept small so that it stays in the CPU's cache. It is read without
 * a lock and has both false negatives and false positives: it can drop an entry, and can return
 * another key's or one that has just been removed. The reader verifies the result, and has a slower
 * fallback. The owner serialises writers.
 */
#ifndef CORE_LOSSY_INDEX_H
#define CORE_LOSSY_INDEX_H

#include "core/util.h"

#define LOSSY_INDEX_WAYS 8
#define LOSSY_INDEX_BITS 24

/* An entry is 8 bits of the hash above a value, or 0. */
struct lossy_bucket {
	_Atomic uint32_t entries[LOSSY_INDEX_WAYS];
};

struct lossy_table {
	struct lossy_bucket *buckets;
	size_t mask;
	void *allocation;
	struct lossy_table *older; /* a reader may still be in it */
};

struct lossy_index {
	struct lossy_table *_Atomic table;
	size_t count;
};

/* Grows a crowded table. If it returns true the table is empty: add everything again. */
bool lossy_index_grow(struct lossy_index *index);
/* @value is not 0. */
void lossy_index_add(struct lossy_index *index, uint64_t hash, uint32_t value);
void lossy_index_remove(struct lossy_index *index, uint64_t hash, uint32_t value);
/* Empties a crowded table, for an owner that leaves entries behind and does not want it to grow. */
void lossy_index_clear_if_crowded(struct lossy_index *index);
void lossy_index_destroy(struct lossy_index *index);

static inline uint32_t lossy_index_entry(uint64_t hash, uint32_t value)
{
	return (uint32_t)(hash >> 56) << LOSSY_INDEX_BITS | value;
}

/* Returns the least value above @after that may belong to @hash, or 0. Start with 0. */
static inline uint32_t lossy_index_next(struct lossy_index *index, uint64_t hash, uint32_t after)
{
	struct lossy_table *table = load_acquire(&index->table);
	uint32_t least = lossy_index_entry(hash, after) + 1, gap = UINT32_MAX;
	struct lossy_bucket *bucket;

	if (!table)
		return 0;
	bucket = &table->buckets[hash & table->mask];

	/* Looking at every entry is cheaper than a mispredicted branch. */
#pragma GCC unroll 8
	for (int i = 0; i < LOSSY_INDEX_WAYS; i++) {
		uint32_t above = load_relaxed(&bucket->entries[i]) - least;

		gap = above < gap ? above : gap;
	}
	return gap < (1U << LOSSY_INDEX_BITS) - after - 1 ? after + 1 + gap : 0;
}

#endif /* CORE_LOSSY_INDEX_H */
