/* SPDX-License-Identifier: MIT */
/* Functions that are shared within pool/. */
#ifndef POOL_INTERNAL_H
#define POOL_INTERNAL_H

#include "pool/pool.h"

/* Accounts for a block that is in no heap as in use. Caller holds pool.lock. */
void pool_mark_used(struct pool *pool, struct block *block);
/* Allocates @size bytes from @heap, or returns NULL. Caller holds pool.lock. */
struct block *pool_take_locked(struct pool *pool, size_t size, struct heap *heap);
/* Removes @size bytes at @start from a block of @heap. Returns NULL if malloc() fails. */
struct block *heap_cut_out(struct heap *heap, struct block *block, char *start, size_t size);

/* Caller holds reserve_lock. */
void pool_add_segment(struct pool *pool, struct segment *segment);
/* Commits part of a sparse segment, within the pool's limit. Caller holds reserve_lock. */
int pool_commit(struct pool *pool, struct segment *segment, char *addr, size_t size);
/* Re-enables huge pages in a block that is about to be filled. Caller holds reserve_lock. */
void pool_restore_huge_pages(const struct pool *pool, const struct block *block);

/* Destroys a segment with no block in a heap that outlives it. Caller holds reserve_lock. */
void pool_remove_segment(struct pool *pool, struct segment *segment);
/* Destroys empty segments until at most @keep bytes are reserved. Caller holds reserve_lock. */
void pool_remove_empty_segments(struct pool *pool, const struct zone *zone, uint64_t keep);

/* Puts a guarded segment, whose block has been freed, in quarantine. */
void pool_quarantine(struct pool *pool, struct segment *segment);
void pool_release_all(struct pool *pool);

#endif /* POOL_INTERNAL_H */
