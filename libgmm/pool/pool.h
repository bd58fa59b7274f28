/* SPDX-License-Identifier: MIT */
/*
 * The allocator behind each place. pool.c deals out the memory that it has, and
 * grow.c and shrink.c change how much that is. alloc.c decides which to try when.
 */
#ifndef POOL_POOL_H
#define POOL_POOL_H

#include "core/counters.h"
#include "core/poison.h"
#include "pool/heap.h"

/* Far beyond any address space, and safe to round up. */
#define POOL_MAX_SIZE (SIZE_MAX / 4)

/*
 * Small blocks have segments of their own. Left to fill the gaps between large
 * ones, they would keep those from merging: that wastes a quarter more.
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
	struct heap holes; /* in sparse segments, without memory */
};

struct pool {
	struct gmm *gmm;
	struct segment_source source;
	union counter_page *counters;
	enum gmm_place place;
	uint64_t capacity; /* all that the machine has */

	/* Held across calls to the system and the driver, so @lock never is. */
	pthread_mutex_t reserve_lock;
	_Atomic uint64_t limit; /* may be read without it */
	uint64_t reserved, peak_reserved;
	struct list segments;
	struct list quarantine; /* vacated segments, oldest first */
	size_t quarantined;

	/* Guards the rest, every heap, and a segment's blocks, index and @spoiled. */
	struct spinlock lock __attribute__((aligned(CACHE_LINE)));
	uint64_t used, peak_used;
	struct list unindexed; /* in use; pool_find_owner() is rare, so it does the indexing */
	struct span *by_address; /* segments; changed under both locks */
	struct zone zones[POOL_ZONES];
	struct heap unusable; /* free, but in a segment whose pages have changed */

	_Atomic uint64_t deferred; /* of @used, the storage that is freed and still held */
};

int pool_create(struct gmm *gmm, enum gmm_place place, bool dontfork, struct pool **out);
void pool_destroy(struct pool *pool);

enum take_mode {
	TAKE_BELOW_PEAK, /* blocks may be on their way back, so it sets no new peak either */
	TAKE_BEFORE_GROWING,
	TAKE_ANY,
};

struct block_request {
	size_t size; /* rounded */
	enum zone_index zone;
	struct heap *own; /* a stream's heap, or NULL */
};

/* A free block, or one from the stream's heap; or NULL. */
struct block *pool_take(struct pool *pool, const struct block_request *request,
			enum take_mode mode);
/* Until its fence has passed, the block waits in that fence's heap. */
void pool_free(struct pool *pool, struct block *block);
/* The same for a block that the counters take for free already. */
void pool_free_uncounted(struct pool *pool, struct block *block);
/* Frees the blocks of a stream's heap whose fences have passed. */
void pool_collect(struct pool *pool, struct heap *heap);

/* As pool_take(), but it reserves memory if need be. */
int pool_grow(struct pool *pool, const struct block_request *request, struct block **out);
/* Tries to have that many bytes free in one piece in each zone, ahead of many allocations. */
void pool_expect(struct pool *pool, const uint64_t bytes[POOL_ZONES]);
/* Gives free memory back until at most @keep bytes are reserved. */
void pool_trim(struct pool *pool, uint64_t keep);
/* Releases empty segments of the host pool's ZONE_STAGING until at most @keep bytes are free. */
void pool_trim_staging(struct pool *pool, uint64_t keep);
/* 0 stands for all that the machine has. */
void pool_set_limit(struct pool *pool, uint64_t limit);
/* segment_settle() for the segment of a block that is in use. */
int pool_revalidate(struct pool *pool, struct block *block, uint64_t *handle);

/* Whether any of these bytes are in a pool of @gmm. *@owner is that of the first one, or 0. */
bool pool_find_owner(struct gmm *gmm, const void *addr, size_t size, gmm_id *owner);
void pool_describe(struct pool *pool, struct gmm_pool_info *info);

/* With GMM_DEBUG=nocache each block has a segment to itself, which goes when it is freed. */
static inline bool pool_caches(const struct pool *pool)
{
	return !pool->source.guard;
}

/* Whether it may serve any later request, and so wait in a stash or in a stream's heap. */
static inline bool pool_recycles(const struct pool *pool, const struct block *block)
{
	return pool_caches(pool) && !block->segment->arena &&
	       block->segment->zone != &pool->zones[ZONE_STAGING];
}

/* Under reserve_lock. @change may be a negated amount. */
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
	if (poisoning() && block_memory(block) != MEMORY_DEVICE)
		poison(block->addr, block->size);
}

static inline void block_unpoison(const struct block *block, size_t size)
{
	if (poisoning() && block_memory(block) != MEMORY_DEVICE)
		unpoison(block->addr, size);
}

#endif /* POOL_POOL_H */
