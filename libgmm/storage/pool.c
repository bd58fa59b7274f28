// SPDX-License-Identifier: MIT
/* Free blocks are merged with free neighbours and binned by size, 16 bins to each power of two. */
#include <sys/mman.h>

#include "core/limits.h"
#include "core/span.h"
#include "storage/pool.h"

#define SUB_BITS 4
#define NR_BINS (64 << SUB_BITS)
/* How many blocks of the request's own bin, which may be too small, are tried. */
#define BIN_TRIES 8
#define MAX_SIZE (SIZE_MAX / 4)
/* A pool grows by a quarter at a time, up to this, or by the request if that is more. */
#define MAX_GROWTH (64 * MIB)

struct segment {
	struct span span;
	enum memory_kind memory;
	struct list blocks;
};

struct pool {
	struct device *device;
	enum gmm_place place;
	size_t granule;

	pthread_mutex_t lock; /* guards the rest, the segments and the blocks */
	struct span *segments;
	size_t reserved;
	uint64_t occupied[NR_BINS / 64];
	struct list bins[NR_BINS];
};

static unsigned int bin_of(size_t size)
{
	unsigned int log = 63 - __builtin_clzll(size);

	return log << SUB_BITS | (size >> (log - SUB_BITS) & ((1 << SUB_BITS) - 1));
}

static void bin_add(struct pool *pool, struct block *block)
{
	unsigned int bin = bin_of(block->size);

	block->is_free = true;
	list_add(&block->bin, &pool->bins[bin]);
	pool->occupied[bin / 64] |= 1ULL << bin % 64;
}

static void bin_del(struct pool *pool, struct block *block)
{
	unsigned int bin = bin_of(block->size);

	block->is_free = false;
	list_del(&block->bin);
	if (list_empty(&pool->bins[bin]))
		pool->occupied[bin / 64] &= ~(1ULL << bin % 64);
}

static struct block *find_fit(struct pool *pool, size_t size)
{
	unsigned int bin = bin_of(size), tries = 0;
	struct block *block;

	list_for_each_entry(block, &pool->bins[bin], bin) {
		if (block->size >= size)
			return block;
		if (++tries == BIN_TRIES)
			break;
	}
	for (bin++; bin < NR_BINS; bin = align_up(bin + 1, 64)) {
		uint64_t above = pool->occupied[bin / 64] >> bin % 64;

		if (above)
			return list_first(&pool->bins[bin + __builtin_ctzll(above)], struct block,
					  bin);
	}
	return NULL;
}

static int map_segment(struct pool *pool, size_t size, void **addr, enum memory_kind *memory)
{
	struct device *device = pool->device;

	if (pool->place == GMM_DEVICE) {
		*memory = MEMORY_DEVICE;
		return device->ops->alloc(device, size, addr);
	}
	*memory = MEMORY_PINNED;
	if (device_is_gpu(device) && !device_map_pinned(device, size, pool->granule, addr))
		return 0;

	/* Where the driver will not pin it, copies are staged. */
	*memory = MEMORY_PAGEABLE;
	return host_map(size, pool->granule, addr);
}

static void segment_destroy(struct pool *pool, struct segment *segment)
{
	size_t size = segment->span.end - segment->span.start;
	void *addr = (void *)(uintptr_t)segment->span.start;
	struct device *device = pool->device;
	struct block *block;

	if (segment->memory == MEMORY_PINNED)
		device->ops->unpin(device, addr);
	if (segment->memory == MEMORY_DEVICE)
		device->ops->free(device, addr);
	else
		munmap(addr, size);

	while ((block = list_pop(&segment->blocks, struct block, neighbours))) {
		if (block->is_free)
			bin_del(pool, block);
		free(block);
	}
	span_remove(&pool->segments, &segment->span);
	pool->reserved -= size;
	free(segment);
}

static int segment_create(struct pool *pool, size_t size, struct block **out)
{
	struct segment *segment = malloc(sizeof(*segment));
	struct block *block = malloc(sizeof(*block));
	void *addr;
	int ret = segment && block ? map_segment(pool, size, &addr, &segment->memory) : no_memory();

	if (ret) {
		free(segment);
		free(block);
		return ret;
	}
	segment->span = (struct span){ .start = (uintptr_t)addr, .end = (uintptr_t)addr + size };
	span_insert(&pool->segments, &segment->span);
	pool->reserved += size;

	*block = (struct block){ .addr = addr, .size = size, .segment = segment };
	list_init(&segment->blocks);
	list_add(&block->neighbours, &segment->blocks);
	bin_add(pool, block);
	*out = block;
	return 0;
}

static void release_empty_segments(struct pool *pool)
{
	struct span *span;
	uint64_t at = 0;

	while ((span = span_find(pool->segments, NULL, at, UINT64_MAX))) {
		struct segment *segment = container_of(span, struct segment, span);
		struct block *block = list_first(&segment->blocks, struct block, neighbours);

		at = span->end;
		if (block->is_free && block->size == span->end - span->start)
			segment_destroy(pool, segment);
	}
}

static int grow_by(struct pool *pool, size_t size, struct block **out)
{
	size_t least = align_up(size, pool->granule);
	size_t ample = align_up(min_u64(pool->reserved / 4, MAX_GROWTH), pool->granule);

	/* They are too small for this request; kept, they would pile up under growing ones. */
	release_empty_segments(pool);
	if (ample > least && !segment_create(pool, ample, out))
		return 0;
	return segment_create(pool, least, out);
}

/* Takes the first @size bytes of a free block. */
static int carve(struct pool *pool, struct block *block, size_t size)
{
	struct block *rest = NULL;

	if (block->size > size) {
		rest = malloc(sizeof(*rest));
		if (!rest)
			return no_memory();
		*rest = (struct block){ block->addr + size, block->size - size,
					.segment = block->segment };
	}
	bin_del(pool, block);
	block->size = size;
	if (rest) {
		list_add(&rest->neighbours, &block->neighbours);
		bin_add(pool, rest);
	}
	return 0;
}

int pool_alloc(struct pool *pool, size_t size, bool grow, struct block **out)
{
	struct block *block;
	int ret = 0;

	if (size > MAX_SIZE)
		return fail(-ENOMEM, "no address space is that large");
	size = pool_rounded(size);

	pthread_mutex_lock(&pool->lock);
	block = find_fit(pool, size);
	if (!block)
		ret = grow ? grow_by(pool, size, &block) : -ENOMEM;
	if (!ret)
		ret = carve(pool, block, size);
	pthread_mutex_unlock(&pool->lock);
	if (!ret)
		*out = block;
	return ret;
}

void pool_expect(struct pool *pool, size_t size)
{
	struct block *block;

	if (!size || size > MAX_SIZE)
		return;
	size = pool_rounded(size);
	pthread_mutex_lock(&pool->lock);
	if (!find_fit(pool, size))
		grow_by(pool, size, &block);
	pthread_mutex_unlock(&pool->lock);
}

/* If the block at @link is free, @block swallows it. */
static void absorb(struct pool *pool, struct block *block, struct list *link)
{
	struct block *other;

	if (link == &block->segment->blocks)
		return;
	other = container_of(link, struct block, neighbours);
	if (!other->is_free)
		return;
	bin_del(pool, other);
	list_del(link);
	if (other->addr < block->addr)
		block->addr = other->addr;
	block->size += other->size;
	free(other);
}

void pool_free(struct pool *pool, struct block *block)
{
	pthread_mutex_lock(&pool->lock);
	store_relaxed(&block->owner, 0);
	absorb(pool, block, block->neighbours.prev);
	absorb(pool, block, block->neighbours.next);
	bin_add(pool, block);
	pthread_mutex_unlock(&pool->lock);
}

static gmm_id owner_at(struct segment *segment, uintptr_t addr)
{
	struct block *block;

	list_for_each_entry(block, &segment->blocks, neighbours)
		if (addr - (uintptr_t)block->addr < block->size)
			return load_acquire(&block->owner);
	return 0;
}

bool pool_find(struct pool *pool, const void *addr, size_t size, gmm_id *owner)
{
	struct span *span;

	pthread_mutex_lock(&pool->lock);
	span = span_find(pool->segments, NULL, (uintptr_t)addr, (uintptr_t)addr + size);
	*owner = span ? owner_at(container_of(span, struct segment, span), (uintptr_t)addr) : 0;
	pthread_mutex_unlock(&pool->lock);
	return span;
}

enum memory_kind block_memory(const struct block *block)
{
	return block->segment->memory;
}

int pool_create(struct device *device, enum gmm_place place, struct pool **out)
{
	struct pool *pool = calloc(1, sizeof(*pool));

	if (!pool)
		return no_memory();
	pool->device = device;
	pool->place = place;
	pool->granule = place == GMM_HOST ? huge_page_size() : 2 * MIB;
	pthread_mutex_init(&pool->lock, NULL);
	for (size_t i = 0; i < NR_BINS; i++)
		list_init(&pool->bins[i]);
	*out = pool;
	return 0;
}

void pool_destroy(struct pool *pool)
{
	if (!pool)
		return;
	while (pool->segments)
		segment_destroy(pool, container_of(pool->segments, struct segment, span));
	free(pool);
}
