// SPDX-License-Identifier: MIT
/*
 * A trim releases only empty host segments. A purge also returns the pages of the free blocks in
 * the others. The addresses stay reserved, and the pages fault in again when they are used. Free
 * bytes that have not been purged are dirty.
 */
#include <sys/mman.h>

#include "core/limits.h"
#include "pool/internal.h"

/* Waiting for this many dirty bytes lets small blocks merge, and so saves system calls. */
#define PURGE_BATCH (16 * MIB)

/* Discards each page that has dirty bytes and is entirely in the block. */
static void purge_block(const struct segment_source *source, const struct block *block)
{
	const uint64_t page = page_size(), first = (uintptr_t)block->addr;
	const uint64_t last = first + block->size;
	uint64_t from = max_u64(align_down(first + block->clean_head, page), align_up(first, page));
	uint64_t to = min_u64(align_up(last - block->clean_tail, page), align_down(last, page));

	if (from < to)
		source->ops->discard(source, block->segment, (char *)(uintptr_t)from, to - from);
}

/* Dirty blocks come first in each bin, so no clean one is visited. Caller holds pool.lock. */
static void take_dirty_blocks(struct heap *heap, struct list *taken)
{
	for (struct list *bin = heap->bins; bin < heap->bins + HEAP_BINS; bin++) {
		while (!list_empty(bin) && block_dirty(list_first(bin, struct block, link))) {
			struct block *block = list_first(bin, struct block, link);

			heap_remove(block);
			list_add(&block->link, taken);
		}
	}
}

/* Caller holds reserve_lock, so a thread that misses these blocks waits instead of growing. */
static void purge_heap(struct pool *pool, struct heap *heap)
{
	struct block *block;
	struct list taken;

	list_init(&taken);
	spin_lock(&pool->lock);
	take_dirty_blocks(heap, &taken);
	spin_unlock(&pool->lock);

	while ((block = list_pop(&taken, struct block, link))) {
		purge_block(&pool->source, block);
		block->clean_head = block->clean_tail = block->size;
		spin_lock(&pool->lock);
		heap_insert(heap, block);
		spin_unlock(&pool->lock);
	}
}

static bool purge_is_due(struct pool *pool, uint64_t keep)
{
	size_t dirty;

	spin_lock(&pool->lock);
	dirty = pool->zones[ZONE_SMALL].free.dirty + pool->zones[ZONE_LARGE].free.dirty;
	spin_unlock(&pool->lock);
	return dirty >= PURGE_BATCH && pool->reserved > keep;
}

void pool_purge(struct pool *pool, uint64_t keep)
{
	if (!with_lock(&pool->reserve_lock, purge_is_due(pool, keep)))
		return;

	pool_trim(pool, keep);
	pthread_mutex_lock(&pool->reserve_lock);
	if (pool->reserved > keep) {
		purge_heap(pool, &pool->zones[ZONE_SMALL].free);
		purge_heap(pool, &pool->zones[ZONE_LARGE].free);
	}
	pthread_mutex_unlock(&pool->reserve_lock);
}

void pool_restore_huge_pages(const struct pool *pool, const struct block *block)
{
	uint64_t from, to;

	if (!block->segment->purged)
		return;
	from = align_up((uintptr_t)block->addr, pool->source.granule);
	to = align_down((uintptr_t)block->addr + block->size, pool->source.granule);
	if (from < to)
		madvise((void *)(uintptr_t)from, to - from, MADV_HUGEPAGE);
}
