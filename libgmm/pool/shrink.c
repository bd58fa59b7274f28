// SPDX-License-Identifier: MIT
/* How a pool releases memory. The static functions are called with reserve_lock held. */
#include "pool/arena.h"
#include "pool/internal.h"

/* How many freed segments keep their addresses, so that a late access faults. */
#define MAX_QUARANTINED 4096

/* Its addresses may be reused from here on. Caller holds pool.lock. */
static void unindex_segment(struct pool *pool, struct segment *segment)
{
	struct span *span;

	span_for_each(span, pool->by_address, segment->span.start, segment->span.start + 1) {
		if (span == &segment->span) {
			span_remove(&pool->by_address, span);
			return;
		}
	}
}

void pool_remove_segment(struct pool *pool, struct segment *segment)
{
	struct block *block;

	spin_lock(&pool->lock);
	unindex_segment(pool, segment);
	spin_unlock(&pool->lock);

	while ((block = list_pop(&segment->blocks, struct block, neighbours)))
		free(block);
	list_del(&segment->link);
	pool_add_reserved(pool, -segment->bytes);
	if (segment->arena)
		arena_free(segment->arena);
	else
		segment_destroy(&pool->source, segment);
}

static bool take_if_empty(struct pool *pool, struct segment *segment)
{
	struct block *block;
	bool empty;

	spin_lock(&pool->lock);
	block = list_first(&segment->blocks, struct block, neighbours);
	empty = block->size == segment_size(segment) &&
		(block->heap == &segment->zone->free || block->heap == &segment->zone->holes ||
		 block->heap == &pool->unusable);
	if (empty)
		heap_remove(block);
	spin_unlock(&pool->lock);
	return empty;
}

void pool_remove_empty_segments(struct pool *pool, const struct zone *zone, uint64_t keep)
{
	for (struct list *at = pool->segments.next; at != &pool->segments;) {
		struct segment *segment = container_of(at, struct segment, link);

		at = at->next;
		if (segment->zone == zone && (pool->reserved > keep || !segment->bytes) &&
		    take_if_empty(pool, segment))
			pool_remove_segment(pool, segment);
	}
}

/* Takes adjacent free chunks, no more than cover @excess, out of @heap; or returns NULL. */
static struct block *take_free_chunks(struct pool *pool, struct heap *heap, uint64_t excess)
{
	struct block *block, *found = NULL;

	spin_lock(&pool->lock);
	for (block = heap_first_from(heap, pool->source.granule); block;
	     block = heap_next(heap, block)) {
		char *start;
		size_t size =
			segment_whole_chunks(block->segment, block->addr, block->size, &start);

		if (!size)
			continue;
		if (size > excess)
			size = segment_chunk_end(block->segment, start + excess - 1) - start;
		found = heap_cut_out(heap, block, start, size);
		break;
	}
	spin_unlock(&pool->lock);
	return found;
}

static void unmap_free_chunks(struct pool *pool, struct zone *zone, uint64_t keep)
{
	struct block *block;

	while (pool->reserved > keep &&
	       (block = take_free_chunks(pool, &zone->free, pool->reserved - keep))) {
		pool->source.ops->decommit(&pool->source, block->segment, block->addr, block->size);
		pool_add_reserved(pool, -block->size);

		spin_lock(&pool->lock);
		heap_insert(&zone->holes, block);
		spin_unlock(&pool->lock);
	}
}

static void shorten_quarantine(struct pool *pool, size_t count)
{
	for (; pool->quarantined > count; pool->quarantined--)
		pool_remove_segment(pool, list_first(&pool->quarantine, struct segment, link));
}

void pool_trim(struct pool *pool, uint64_t keep)
{
	pthread_mutex_lock(&pool->reserve_lock);
	for (size_t i = POOL_ZONES; pool_caches(pool) && i--;) {
		if (segments_are_sparse(&pool->source))
			unmap_free_chunks(pool, &pool->zones[i], keep);
		pool_remove_empty_segments(pool, &pool->zones[i], keep);
	}
	pthread_mutex_unlock(&pool->reserve_lock);
}

void pool_trim_staging(struct pool *pool, uint64_t keep)
{
	const struct zone *zone = &pool->zones[ZONE_STAGING];
	uint64_t unused;

	pthread_mutex_lock(&pool->reserve_lock);
	unused = with_lock(&pool->lock, zone->free.bytes);
	if (pool_caches(pool) && unused > keep)
		pool_remove_empty_segments(pool, zone, pool->reserved - (unused - keep));
	pthread_mutex_unlock(&pool->reserve_lock);
}

void pool_set_limit(struct pool *pool, uint64_t limit)
{
	if (!limit)
		limit = pool->source.ops->capacity(pool->source.device);
	pthread_mutex_lock(&pool->reserve_lock);
	pool->limit = limit;
	pthread_mutex_unlock(&pool->reserve_lock);
	pool_trim(pool, limit);
}

void pool_quarantine(struct pool *pool, struct segment *segment)
{
	size_t bytes;
	bool kept;

	pthread_mutex_lock(&pool->reserve_lock);
	bytes = segment->bytes;
	kept = pool->source.ops->vacate && pool->source.ops->vacate(&pool->source, segment);
	pool_add_reserved(pool, segment->bytes - bytes);
	if (kept) {
		list_del(&segment->link);
		list_add_tail(&segment->link, &pool->quarantine);
		pool->quarantined++;
		shorten_quarantine(pool, MAX_QUARANTINED);
	} else {
		pool_remove_segment(pool, segment);
	}
	pthread_mutex_unlock(&pool->reserve_lock);
}

/* Stops reusing the segment's free blocks, so that it drains. Caller holds pool.lock. */
static void mark_unusable(struct pool *pool, struct segment *segment)
{
	struct block *block;

	segment->unusable = true;
	heap_for_each(block, &segment->zone->free) {
		if (block->segment == segment) {
			heap_remove(block);
			heap_insert(&pool->unusable, block);
		}
	}
	if (segment->stale == STALE_UNMAPPED) {
		unindex_segment(pool, segment);
		unpoison(segment_start(segment), segment_size(segment));
	}
}

int pool_revalidate(struct pool *pool, struct block *block, uint64_t *handle)
{
	struct segment *segment = block->segment;
	int reason;

	pthread_mutex_lock(&pool->reserve_lock);
	reason = segment_revalidate(&pool->source, segment);
	if (reason > STALE_NONE || (segment->pinning && segment->memory != MEMORY_PINNED)) {
		spin_lock(&pool->lock);
		mark_unusable(pool, segment);
		spin_unlock(&pool->lock);
	}
	*handle = segment->handle;
	pthread_mutex_unlock(&pool->reserve_lock);
	return reason;
}

/* The pool is being destroyed, so its heaps need not stay consistent. */
void pool_release_all(struct pool *pool)
{
	shorten_quarantine(pool, 0);
	while (!list_empty(&pool->segments))
		pool_remove_segment(pool, list_first(&pool->segments, struct segment, link));
}
