/* SPDX-License-Identifier: MIT */
/*
 * The caching allocator for one place. pool.c allocates from the memory that it has, and grow.c and
 * shrink.c change how much that is. alloc/alloc.c decides which to try when.
 */
#ifndef POOL_POOL_H
#define POOL_POOL_H

#include "core/counters.h"
#include "core/poison.h"
#include "pool/heap.h"

/* Far beyond any address space, and safe to round up. */
#define POOL_MAX_SIZE (SIZE_MAX / 4)

/*
 * Small blocks have segments of their own. In the gaps between large blocks they would keep those
 * from merging, which wastes a quarter more.
 */
#define POOL_SMALL (4 * MIB)

enum zone_index {
	ZONE_SMALL,
	ZONE_LARGE,
	/*
	 * Snapshots and staging buffers, in segments that forked children do not get: fork() copies
	 * every pinned page, in use or not. It never serves the application's storage.
	 */
	ZONE_STAGING,
	POOL_ZONES,
};

/* The free blocks for one range of sizes, or of one arena. */
struct zone {
	struct heap free;
	struct heap holes; /* uncommitted ranges of sparse segments */
};

struct pool {
	struct gmm *gmm;
	struct segment_source source;
	union counter_page *counters;
	enum gmm_place place;
	uint64_t capacity; /* the total memory of this place */

	/* Held across calls to the system and the driver, so that @lock never has to be. */
	pthread_mutex_t reserve_lock;
	_Atomic uint64_t limit; /* may be read without it */
	uint64_t reserved, peak_reserved;
	struct list segments;
	struct list quarantine; /* vacated segments, oldest first */
	size_t quarantined;

	/* Guards the rest, every heap, and a segment's blocks, index and @unusable. */
	struct spinlock lock __attribute__((aligned(CACHE_LINE)));
	uint64_t used, peak_used;
	struct list unindexed; /* used blocks; pool_find_owner() is rare, so it indexes them */
	struct span *by_address; /* segments; changed under both locks */
	struct zone zones[POOL_ZONES];
	struct heap unusable; /* free, but in a segment whose pages have changed */

	_Atomic uint64_t deferred; /* of @used, the storage that is freed and still held */
};

/* @flags is enum gmm_open_flags. */
int pool_create(struct gmm *gmm, enum gmm_place place, uint32_t flags, struct pool **out);
/* Finds the enum physical_flags that @flags ask for, and fails unless the device supports them. */
int pool_physical_flags(const struct device *device, uint32_t flags, uint32_t *out);
void pool_destroy(struct pool *pool);

enum take_mode {
	TAKE_BELOW_PEAK, /* sets no new peak, since blocks may be about to come back */
	TAKE_BEFORE_GROWING,
	TAKE_ANY,
};

struct block_request {
	size_t size; /* rounded */
	enum zone_index zone;
	struct heap *own; /* a stream's heap, or NULL */
};

/* Returns a free block, one from the stream's heap, or NULL. */
struct block *pool_take(struct pool *pool, const struct block_request *request,
			enum take_mode mode);
/* Frees a block. Until its fence has passed, it waits in that fence's heap. */
void pool_free(struct pool *pool, struct block *block);
/* Like pool_free(), for a block that the published counters already count as free. */
void pool_free_uncounted(struct pool *pool, struct block *block);
/* Frees the blocks of a stream's heap whose fences have passed. */
void pool_collect(struct pool *pool, struct heap *heap);

/* Like pool_take(), but reserves more memory if necessary. */
int pool_grow(struct pool *pool, const struct block_request *request, struct block **out);
/* The part of alloc_expect() that grows the pool. */
void pool_expect(struct pool *pool, const uint64_t bytes[POOL_ZONES]);
/* Releases free memory until at most @keep bytes are reserved. */
void pool_trim(struct pool *pool, uint64_t keep);
/* See gmm_pool_purge(). */
void pool_purge(struct pool *pool, uint64_t keep);
/* Releases empty segments of the host pool's ZONE_STAGING until at most @keep bytes are free. */
void pool_trim_staging(struct pool *pool, uint64_t keep);
/* Sets the limit and trims to it. 0 means the total memory of the place. */
void pool_set_limit(struct pool *pool, uint64_t limit);
/* Calls segment_revalidate() on a used block's segment, and stops reusing a changed one. */
int pool_revalidate(struct pool *pool, struct block *block, uint64_t *handle);

/* Returns whether the range overlaps a pool of @gmm. *@owner has its first byte, or is 0. */
bool pool_find_owner(struct gmm *gmm, const void *addr, size_t size, gmm_id *owner);
void pool_describe(struct pool *pool, struct gmm_pool_info *info);

/* With GMM_DEBUG=nocache each block has a segment to itself, which is freed with it. */
static inline bool pool_caches(const struct pool *pool)
{
	return !pool->source.guard;
}

/* Returns whether the block may serve any request, so a thread cache or stream may keep it. */
static inline bool pool_recycles(const struct pool *pool, const struct block *block)
{
	return pool_caches(pool) && !block->segment->arena &&
	       block->segment->zone != &pool->zones[ZONE_STAGING];
}

/* @change may be a negated amount. Caller holds reserve_lock. */
static inline void pool_add_reserved(struct pool *pool, uint64_t change)
{
	pool->reserved += change;
	counter_add(pool->counters,
		    pool->place == GMM_HOST ? GMM_COUNTER_HOST_RESERVED :
					      GMM_COUNTER_DEVICE_RESERVED,
		    change);
}

static inline enum gmm_counter used_counter(enum gmm_place place)
{
	return GMM_COUNTER_HOST_USED + place * (GMM_COUNTER_DEVICE_USED - GMM_COUNTER_HOST_USED);
}

static inline enum zone_index zone_for(size_t size)
{
	return size >= POOL_SMALL ? ZONE_LARGE : ZONE_SMALL;
}

static inline size_t pool_rounded(size_t size)
{
	return align_up(size ? size : 1, POOL_ALIGN);
}

static inline enum memory_kind block_memory(const struct block *block)
{
	return load_acquire(&block->segment->memory);
}

static inline void block_poison(const struct block *block)
{
	if (poisoning() && block_memory(block) != MEMORY_DEVICE && !block->segment->arena)
		poison(block->addr, block->size);
}

static inline void block_unpoison(const struct block *block, size_t size)
{
	if (poisoning() && block_memory(block) != MEMORY_DEVICE && !block->segment->arena)
		unpoison(block->addr, size);
}

#endif /* POOL_POOL_H */
