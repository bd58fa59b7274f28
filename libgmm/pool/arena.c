// SPDX-License-Identifier: MIT
#include <inttypes.h>

#include "core/opts.h"
#include "pool/arena.h"
#include "pool/internal.h"

/*
 * Above AddressSanitizer's shadow, and far below its heap, a PIE and mmap()'s area. A pair of
 * 32-bit arguments can look like a pointer, so the upper half avoids round numbers.
 */
#define DEFAULT_BASE ((uint64_t)0x2381 << 32)
#define DEFAULT_STEP ((uint64_t)1 << 40)
#define DEFAULT_TRIES 16

#define ADDRESS_MAX ((uint64_t)1 << 57)

/* The alignment of the blocks of PyTorch's allocator. */
#define ARENA_ALIGN 512

/* The driver treats an address as a hint. Returns 1 if it chose another one. */
static int reserve_at(struct device *device, uint64_t base, size_t size, void **out)
{
	int ret = device->memory->reserve(device, (void *)(uintptr_t)base, size, out);

	if (ret || (uintptr_t)*out == base)
		return ret;
	device->memory->unreserve(device, *out, size);
	return 1;
}

static int reserve_anywhere(struct device *device, size_t size, void **out)
{
	for (unsigned int i = 0; i < DEFAULT_TRIES; i++)
		if (!reserve_at(device, DEFAULT_BASE + i * DEFAULT_STEP, size, out))
			return 0;
	return device->memory->reserve(device, NULL, size, out);
}

static int reserve(struct gmm *gmm, uint64_t base, size_t size, void **out)
{
	int ret;

	if (!base)
		return reserve_anywhere(gmm->device, size, out);
	ret = reserve_at(gmm->device, base, size, out);
	/* An earlier arena may still be there only because queued work holds it. */
	if (ret > 0 || ret == -ENOMEM) {
		context_reclaim(gmm, GMM_DEVICE, RECLAIM_WAIT);
		ret = reserve_at(gmm->device, base, size, out);
	}
	if (ret <= 0 && ret != -ENOMEM)
		return ret;
	return fail(-EADDRNOTAVAIL,
		    "the driver cannot reserve the addresses from %#" PRIx64 " to %#" PRIx64
		    "; another arena or mapping may overlap them",
		    base, base + size);
}

static int read_opts(const struct gmm *gmm, struct gmm_arena_opts *opts,
		     const struct gmm_arena_opts *theirs)
{
	const struct device *device = gmm->device;
	int ret = opts_read(opts, theirs) ?: check_flags(opts->reserved, 0);

	if (!ret)
		ret = check_flags(opts->flags, GMM_OPEN_EXPORTABLE | GMM_OPEN_RDMA);
	if (ret)
		return ret;
	if (!device->granule)
		return fail(-EOPNOTSUPP, "an arena needs virtual memory, which %s lacks",
			    device->name);
	if (opts->base % device->granule || opts->base > ADDRESS_MAX ||
	    opts->capacity > ADDRESS_MAX)
		return fail(-EINVAL,
			    "an arena's base must be a multiple of %zu, and its base and "
			    "capacity at most 2^57",
			    device->granule);
	opts->capacity =
		align_up(opts->capacity ?: 2 * gmm->pools[GMM_DEVICE]->capacity, device->granule);
	return 0;
}

/* Takes ownership of the reservation. */
static int add_arena(struct gmm *gmm, char *addr, size_t size, uint32_t physical_flags,
		     struct gmm_arena **out)
{
	struct pool *pool = gmm->pools[GMM_DEVICE];
	const struct segment_source source = { &segment_vmm_ops, gmm->device,
					       .granule = gmm->device->granule,
					       .physical_flags = pool->source.physical_flags |
								 physical_flags };
	struct gmm_arena *arena;
	struct segment *segment;
	struct block *block;
	int ret = segment_create(&source, addr, size, &segment);

	if (ret) {
		gmm->device->memory->unreserve(gmm->device, addr, size);
		return ret;
	}
	arena = calloc(1, sizeof(*arena));
	block = arena ? heap_create_block(segment, addr, size) : NULL;
	if (!block) {
		segment_destroy(&source, segment);
		free(arena);
		return no_memory();
	}
	segment->zone = &arena->blocks;
	segment->arena = arena;
	segment->memory = gmm->device->is_gpu ? MEMORY_DEVICE : MEMORY_PAGEABLE;
	arena->source = source;
	arena->gmm = gmm;
	arena->segment = segment;
	arena->refs = 1;
	pthread_mutex_init(&arena->launch_order.lock, NULL);
	pthread_mutex_init(&arena->unwritten_lock, NULL);
	pthread_mutex_init(&arena->sleep_lock, NULL);
	heap_init(&arena->blocks.free);
	heap_insert(&arena->blocks.free, block);

	pthread_mutex_lock(&pool->reserve_lock);
	pool_add_segment(pool, segment);
	pthread_mutex_unlock(&pool->reserve_lock);
	*out = arena;
	return 0;
}

int gmm_arena_create(struct gmm *gmm, const struct gmm_arena_opts *theirs, struct gmm_arena **out)
{
	int ret = out ? context_check(gmm) : fail_null();
	struct gmm_arena_opts opts = {};
	uint32_t flags;
	void *addr;

	if (!ret)
		ret = read_opts(gmm, &opts, theirs) ?:
			      pool_physical_flags(gmm->device, opts.flags, &flags);
	if (!ret)
		ret = reserve(gmm, opts.base, opts.capacity, &addr);
	return ret ? ret : add_arena(gmm, addr, opts.capacity, flags, out);
}

int arena_begin_use(struct gmm_arena *arena)
{
	if (!arena)
		return 0;
	arena->users++;
	if (!arena->asleep)
		return 0;
	arena->users--;
	return fail(-ENXIO, "the arena is asleep; wake it first");
}

void arena_end_use(struct gmm_arena *arena)
{
	if (arena)
		arena->users--;
}

void arena_free(struct gmm_arena *arena)
{
	if (arena->release_sleep)
		arena->release_sleep(arena);
	segment_destroy(&arena->source, arena->segment);
	free(arena->dropped_chunks.at);
	free(arena);
}

void gmm_arena_destroy(struct gmm_arena *arena)
{
	if (arena && !context_inherited(arena->gmm))
		arena_put(arena);
}

/* reserve_lock ensures that this never finds an arena that has lost its last reference. */
struct gmm_arena *arena_at(struct gmm *gmm, uint64_t addr)
{
	struct pool *pool = gmm->pools[GMM_DEVICE];
	struct gmm_arena *arena;
	struct span *span;

	pthread_mutex_lock(&pool->reserve_lock);
	span = span_find(pool->by_address, NULL, addr, addr + 1);
	arena = span ? container_of(span, struct segment, span)->arena : NULL;
	if (arena)
		arena->refs++;
	pthread_mutex_unlock(&pool->reserve_lock);
	return arena;
}

void arena_put(struct gmm_arena *arena)
{
	struct pool *pool;

	if (!arena)
		return;
	pool = arena->gmm->pools[GMM_DEVICE];
	pthread_mutex_lock(&pool->reserve_lock);
	if (!--arena->refs)
		pool_remove_segment(pool, arena->segment);
	pthread_mutex_unlock(&pool->reserve_lock);
}

int arena_check(const struct gmm_arena *arena, const struct gmm *gmm, uint32_t place)
{
	if (arena && arena->gmm != gmm)
		return fail(-EINVAL, "the arena belongs to another context");
	if (arena && place != GMM_DEVICE)
		return fail(-EINVAL, "an arena is device memory; set the place to GMM_DEVICE");
	return 0;
}

/* Searches from the end, since a graph file lists its storages in address order. */
static struct block *free_block_at(struct gmm_arena *arena, uint64_t addr, size_t size)
{
	struct list *blocks = &arena->segment->blocks;

	for (struct list *at = blocks->prev; at != blocks; at = at->prev) {
		struct block *block = container_of(at, struct block, neighbours);
		uint64_t offset = addr - (uintptr_t)block->addr;

		if (offset < block->size)
			return block->heap && size <= block->size - offset ? block : NULL;
	}
	return NULL;
}

/* Commits every granule of the block that has no memory yet. Caller holds reserve_lock. */
static int commit_pages(struct pool *pool, const struct block *block)
{
	struct segment *segment = block->segment;
	uint64_t at = align_down((uintptr_t)block->addr, segment->arena->source.granule);
	uint64_t end =
		align_up((uintptr_t)block->addr + block->size, segment->arena->source.granule);
	int ret = 0;

	while (at < end && !ret) {
		const struct span *chunk = span_find(segment->chunks, NULL, at, end);
		uint64_t next = chunk ? chunk->start : end;

		if (next > at)
			ret = pool_commit(pool, segment, (char *)(uintptr_t)at, next - at);
		at = chunk ? chunk->end : end;
	}
	return ret;
}

/* Caller holds reserve_lock, so no other thread sees a block that is in use without memory. */
static int take(struct gmm_arena *arena, uint64_t addr, size_t size, struct block **out)
{
	struct pool *pool = arena->gmm->pools[GMM_DEVICE];
	struct heap *heap = &arena->blocks.free;
	struct block *fit, *block = NULL;
	int ret;

	if (arena->asleep)
		return fail(-ENXIO, "the arena is asleep; wake it first");
	spin_lock(&pool->lock);
	fit = addr ? free_block_at(arena, addr, size) : heap_fit(heap, size);
	if (fit)
		block = heap_cut_out(heap, fit, addr ? (char *)(uintptr_t)addr : fit->addr, size);
	spin_unlock(&pool->lock);
	if (!fit && addr)
		return fail(-EINVAL, "address %#" PRIx64 " is not free in the arena", addr);
	if (!block)
		return fit ? no_memory() : fail(-ENOMEM, "the arena is out of addresses");

	ret = commit_pages(pool, block);
	spin_lock(&pool->lock);
	if (ret)
		heap_insert(heap, block);
	else
		pool_mark_used(pool, block);
	spin_unlock(&pool->lock);
	if (!ret) {
		arena->refs++;
		arena->frontier = max_u64(arena->frontier, (uintptr_t)block->addr + block->size);
		*out = block;
	}
	return ret;
}

int arena_take(struct gmm_arena *arena, uint64_t addr, size_t size, struct block **out)
{
	struct pool *pool = arena->gmm->pools[GMM_DEVICE];

	if (addr % ARENA_ALIGN)
		return fail(-EINVAL, "address %#" PRIx64 " is not aligned", addr);
	return with_lock(&pool->reserve_lock,
			 take(arena, addr, align_up(size ? size : 1, ARENA_ALIGN), out));
}

int arena_list(struct gmm_arena *arena, id_vec *ids)
{
	struct pool *pool = arena->gmm->pools[GMM_DEVICE];
	const struct block *block;
	int ret;

	/* No block is added under reserve_lock, and each block holds a reference. */
	pthread_mutex_lock(&pool->reserve_lock);
	ret = vec_reserve(ids, ids->count + arena->refs);
	spin_lock(&pool->lock);
	list_for_each_entry(block, &arena->segment->blocks, neighbours)
		if (!ret && !block->heap)
			ids->at[ids->count++] = load_acquire(&block->owner);
	spin_unlock(&pool->lock);
	pthread_mutex_unlock(&pool->reserve_lock);
	return ret;
}
