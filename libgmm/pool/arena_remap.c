// SPDX-License-Identifier: MIT
/*
 * Gives an arena's physical memory back, and maps new memory at the same addresses. The chunks keep
 * their bounds, since a graph's copy node that was within one mapping may have to stay so.
 */
#include "pool/arena.h"
#include "pool/internal.h"

int arena_prepare_unmap(struct gmm_arena *arena)
{
	struct pool *pool = arena->gmm->pools[GMM_DEVICE];
	struct span *chunk;
	int ret = 0;

	pthread_mutex_lock(&pool->reserve_lock);
	arena->dropped_chunks.count = 0;
	span_for_each(chunk, arena->segment->chunks, 0, UINT64_MAX)
		ret = ret ?: vec_push(&arena->dropped_chunks, *chunk);
	pthread_mutex_unlock(&pool->reserve_lock);
	return ret;
}

void arena_unmap(struct gmm_arena *arena)
{
	struct pool *pool = arena->gmm->pools[GMM_DEVICE];

	pthread_mutex_lock(&pool->reserve_lock);
	pool_add_reserved(pool, -arena->segment->bytes);
	arena->source.ops->vacate(&arena->source, arena->segment);
	pthread_mutex_unlock(&pool->reserve_lock);
}

/* Forgets the chunks that no block uses. Both are in address order. Caller holds pool.lock. */
static void drop_unused_chunks(struct gmm_arena *arena)
{
	struct span *chunks = arena->dropped_chunks.at;
	const struct block *block;
	size_t kept = 0, i = 0;

	list_for_each_entry(block, &arena->segment->blocks, neighbours) {
		const uint64_t start = (uintptr_t)block->addr, end = start + block->size;

		for (; !block->heap && i < arena->dropped_chunks.count && chunks[i].start < end;
		     i++)
			if (chunks[i].end > start)
				chunks[kept++] = chunks[i];
	}
	arena->dropped_chunks.count = kept;
}

int arena_remap(struct gmm_arena *arena)
{
	struct pool *pool = arena->gmm->pools[GMM_DEVICE];
	int ret = 0;

	pthread_mutex_lock(&pool->reserve_lock);
	spin_lock(&pool->lock);
	drop_unused_chunks(arena);
	spin_unlock(&pool->lock);
	for (size_t i = 0; i < arena->dropped_chunks.count && !ret; i++) {
		const struct span *chunk = &arena->dropped_chunks.at[i];

		if (!span_find(arena->segment->chunks, NULL, chunk->start, chunk->end))
			ret = pool_commit(pool, arena->segment, (char *)(uintptr_t)chunk->start,
					  chunk->end - chunk->start);
	}
	pthread_mutex_unlock(&pool->reserve_lock);
	return ret;
}
