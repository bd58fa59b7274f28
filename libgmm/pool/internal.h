/* SPDX-License-Identifier: MIT */
/* What pool.c, grow.c, shrink.c and arena.c ask of each other. */
#ifndef POOL_INTERNAL_H
#define POOL_INTERNAL_H

#include "pool/pool.h"

/* Under the pool's lock. The first takes a block that is in no heap. */
void pool_mark_used(struct pool *pool, struct block *block);
struct block *pool_take_locked(struct pool *pool, size_t size, struct heap *heap);
/* Takes @size bytes at @start out of a block of @heap. NULL without memory. */
struct block *heap_cut_out(struct heap *heap, struct block *block, char *start, size_t size);

/* Under reserve_lock. The second puts memory behind part of a sparse segment. */
void pool_add_segment(struct pool *pool, struct segment *segment);
int pool_commit(struct pool *pool, struct segment *segment, char *addr, size_t size);

/* Likewise. The first takes a segment that has no block in a heap that outlives it. */
void pool_remove_segment(struct pool *pool, struct segment *segment);
void pool_remove_empty_segments(struct pool *pool, const struct zone *zone, uint64_t keep);

/* Puts a guarded segment, whose block has gone, in quarantine. */
void pool_quarantine(struct pool *pool, struct segment *segment);
void pool_release_all(struct pool *pool);

#endif /* POOL_INTERNAL_H */
