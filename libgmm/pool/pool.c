// SPDX-License-Identifier: MIT
#include <string.h>

#include "core/limits.h"
#include "pool/arena.h"
#include "pool/internal.h"

void pool_mark_used(struct pool *pool, struct block *block)
{
	block->inherited = block->fence;
	block->clean_head = block->clean_tail = 0;
	list_add(&block->link, &pool->unindexed);
	pool->used += block->size;
	pool->peak_used = max_u64(pool->peak_used, pool->used);
	counter_add(pool->counters, used_counter(pool->place), block->size);
}

static struct block *take_block(struct pool *pool, struct block *block, size_t size)
{
	struct heap *heap;

	if (!block)
		return NULL;
	heap = block->heap;
	heap_remove(block);
	if (!heap_split_block(block, size, heap)) {
		heap_insert(heap, block);
		return NULL;
	}
	pool_mark_used(pool, block);
	return block;
}

struct block *heap_cut_out(struct heap *heap, struct block *block, char *start, size_t size)
{
	struct block *head = NULL;

	heap_remove(block);
	if (start != block->addr) {
		head = block;
		block = NULL;
		if (heap_split_block(head, start - head->addr, heap)) {
			block = heap_next_neighbour(head, heap);
			heap_remove(block);
		}
	}
	if (block && !heap_split_block(block, size, heap)) {
		heap_insert(heap, block);
		block = NULL;
	}
	if (head)
		heap_insert(heap, head);
	return block;
}

struct block *pool_take_locked(struct pool *pool, size_t size, struct heap *heap)
{
	return take_block(pool, heap_fit(heap, size), size);
}

/*
 * A stream's block cannot merge with free neighbours until its fence has passed, so splitting it
 * when another block fits would fragment the pool.
 */
static struct block *choose_block(struct pool *pool, const struct block_request *request,
				  enum take_mode mode)
{
	const size_t size = request->size;
	struct heap *own = request->own;
	struct zone *zone = &pool->zones[request->zone];
	struct block *pending = own && own->bytes ? heap_fit(own, size) : NULL, *idle;

	if (pending && pending->segment->zone != zone && mode != TAKE_ANY)
		pending = NULL;
	if (pending && pending->size <= size + size / 8)
		return pending;
	idle = heap_fit(&zone->free, size);
	return idle || mode == TAKE_BELOW_PEAK ? idle : pending;
}

struct block *pool_take(struct pool *pool, const struct block_request *request, enum take_mode mode)
{
	struct block *block = NULL;

	spin_lock_backoff(&pool->lock);
	if (mode != TAKE_BELOW_PEAK || pool->used + request->size <= pool->peak_used)
		block = take_block(pool, choose_block(pool, request, mode), request->size);
	spin_unlock(&pool->lock);
	return block;
}

static void make_free(struct pool *pool, struct block *block)
{
	block->fence = (struct fence){};
	if (block->segment->unusable) {
		heap_insert(&pool->unusable, block);
		return;
	}
	block_poison(block);
	heap_insert(&block->segment->zone->free, block);
}

void pool_free_uncounted(struct pool *pool, struct block *block)
{
	struct segment *segment = block->segment;
	struct gmm_arena *arena = segment->arena;
	bool guarded = !pool_caches(pool) && !arena;

	spin_lock_backoff(&pool->lock);
	store_relaxed(&block->owner, 0);
	if (list_empty(&block->link))
		span_remove(&segment->index, &block->node);
	else
		list_del(&block->link);
	pool->used -= block->size;

	if (guarded) {
		list_del(&block->neighbours);
		free(block);
	} else if (fence_passed(&block->fence)) {
		make_free(pool, block);
	} else {
		heap_insert(block->fence.heap, block);
	}
	spin_unlock(&pool->lock);

	if (guarded)
		pool_quarantine(pool, segment);
	else if (arena)
		arena_put(arena);
}

void pool_free(struct pool *pool, struct block *block)
{
	counter_add(pool->counters, used_counter(pool->place), -block->size);
	pool_free_uncounted(pool, block);
}

void pool_collect(struct pool *pool, struct heap *heap)
{
	struct block *block;

	spin_lock(&pool->lock);
	while ((block = heap_oldest(heap)) && fence_passed(&block->fence)) {
		heap_remove(block);
		make_free(pool, block);
	}
	spin_unlock(&pool->lock);
}

static gmm_id owner_at(struct pool *pool, struct segment *segment, uint64_t addr)
{
	struct block *block;
	struct span *node;

	while ((block = list_pop(&pool->unindexed, struct block, link))) {
		block->node.start = (uintptr_t)block->addr;
		block->node.end = block->node.start + block->size;
		span_insert(&block->segment->index, &block->node);
	}
	node = span_find(segment->index, NULL, addr, addr + 1);
	return node ? load_acquire(&container_of(node, struct block, node)->owner) : 0;
}

static bool pool_find(struct pool *pool, const void *addr, size_t size, gmm_id *owner)
{
	uint64_t start = (uintptr_t)addr;
	struct span *span;

	spin_lock(&pool->lock);
	span = span_find(pool->by_address, NULL, start, start + size);
	*owner = span ? owner_at(pool, container_of(span, struct segment, span), start) : 0;
	spin_unlock(&pool->lock);
	return span;
}

bool pool_find_owner(struct gmm *gmm, const void *addr, size_t size, gmm_id *owner)
{
	return pool_find(gmm->pools[GMM_HOST], addr, size, owner) ||
	       pool_find(gmm->pools[GMM_DEVICE], addr, size, owner);
}

void pool_describe(struct pool *pool, struct gmm_pool_info *info)
{
	struct segment *segment;

	pthread_mutex_lock(&pool->reserve_lock);
	info->limit = pool->limit;
	info->reserved = pool->reserved;
	info->peak_reserved = pool->peak_reserved;
	info->pinned = 0;
	list_for_each_entry(segment, &pool->segments, link)
		if (segment->memory == MEMORY_PINNED)
			info->pinned += segment->bytes;

	spin_lock(&pool->lock);
	info->used = pool->used;
	info->peak_used = pool->peak_used;
	info->pending = pool_caches(pool) ? pool->reserved - pool->used - pool->unusable.bytes : 0;
	list_for_each_entry(segment, &pool->segments, link)
		if (segment->arena && pool_caches(pool))
			info->pending -=
				segment->bytes + segment->zone->free.bytes - segment_size(segment);
	info->largest_free = 0;
	for (struct zone *zone = pool->zones; zone < pool->zones + POOL_ZONES; zone++) {
		info->pending -= zone->free.bytes;
		if (zone != &pool->zones[ZONE_STAGING])
			info->largest_free = max_u64(info->largest_free, heap_largest(&zone->free));
	}
	spin_unlock(&pool->lock);
	pthread_mutex_unlock(&pool->reserve_lock);
}

static struct segment_source choose_source(struct gmm *gmm, enum gmm_place place, bool dontfork)
{
	struct segment_source source = { .device = gmm->device, .dontfork = dontfork };
	bool nocache = gmm->debug & DEBUG_NOCACHE;

	if (place == GMM_HOST || !gmm->device->is_gpu) {
		source.ops = &segment_host_ops;
		source.granule = nocache ? page_size() : limits_huge_page_size();
	} else if (gmm->device->granule) {
		source.ops = &segment_vmm_ops;
		source.granule = gmm->device->granule;
	} else {
		source.ops = &segment_plain_ops;
		source.granule = nocache ? POOL_ALIGN : 2 * MIB;
	}
	if (place == GMM_HOST && gmm->tracker.slots)
		source.tracker = &gmm->tracker;
	source.guard = nocache ? source.granule : 0;
	return source;
}

int pool_physical_flags(const struct device *device, uint32_t flags, uint32_t *out)
{
	*out = (flags & GMM_OPEN_EXPORTABLE ? PHYSICAL_EXPORTABLE : 0) |
	       (flags & GMM_OPEN_RDMA ? PHYSICAL_RDMA : 0);
	if (*out & ~device->physical_flags)
		return fail(-EOPNOTSUPP, "%s has no virtual memory that is %s", device->name,
			    *out & ~device->physical_flags & PHYSICAL_RDMA ? "RDMA-capable" :
									     "exportable");
	return 0;
}

int pool_create(struct gmm *gmm, enum gmm_place place, uint32_t flags, struct pool **out)
{
	uint32_t physical_flags;
	struct pool *pool;
	int ret = pool_physical_flags(gmm->device, flags, &physical_flags);

	if (ret)
		return ret;
	pool = aligned_alloc(_Alignof(struct pool), sizeof(*pool));
	if (!pool)
		return no_memory();
	memset(pool, 0, sizeof(*pool));
	pool->gmm = gmm;
	pool->source = choose_source(gmm, place, flags & GMM_OPEN_DONTFORK);
	pool->source.physical_flags = physical_flags;
	pool->counters = gmm->counters;
	pool->place = place;
	pthread_mutex_init(&pool->reserve_lock, NULL);
	list_init(&pool->segments);
	list_init(&pool->quarantine);
	list_init(&pool->unindexed);
	for (size_t i = 0; i < POOL_ZONES; i++) {
		heap_init(&pool->zones[i].free);
		heap_init(&pool->zones[i].holes);
	}
	heap_init(&pool->unusable);
	pool_set_limit(pool, 0);
	pool->capacity = pool->limit;
	*out = pool;
	return 0;
}

void pool_destroy(struct pool *pool)
{
	if (!pool)
		return;
	counter_add(pool->counters, used_counter(pool->place), -pool->used);
	pool_release_all(pool);
	free(pool);
}
