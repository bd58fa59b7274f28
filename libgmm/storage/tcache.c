// SPDX-License-Identifier: MIT
#include <string.h>

#include "storage/id.h"
#include "storage/tcache.h"

#define SHARDS 32
#define SLOTS 8
#define BIN_BITS 4

/* Caches a block only of the size that it saw last, so sizes that never repeat bypass it. */
struct tcache_bin {
	size_t size;
	struct block *block;
};

struct tcache_shard {
	struct spinlock lock; /* guards the rest */
	unsigned int nr_slots;
	struct storage *slots[SLOTS];
	struct tcache_bin bins[2][1 << BIN_BITS];
} __attribute__((aligned(2 * CACHE_LINE))); /* CPUs fetch lines in pairs */

struct tcache {
	_Atomic uint32_t nonempty[2]; /* for each place, the shards that may have a block */
	struct tcache_shard shards[SHARDS];
};

static struct tcache_bin *bin_for(struct tcache_shard *shard, enum gmm_place place, size_t size)
{
	return &shard->bins[place][hash_u64(size) >> (64 - BIN_BITS)];
}

struct storage *tcache_take(struct gmm *gmm, enum gmm_place place, size_t size,
			    struct block **block)
{
	unsigned int lane = counter_lane();
	struct tcache_shard *shard = &gmm->tcache->shards[lane % SHARDS];
	struct tcache_bin *bin = bin_for(shard, place, size);
	struct storage *s = NULL;

	*block = NULL;
	spin_lock(&shard->lock);
	if (shard->nr_slots)
		s = shard->slots[--shard->nr_slots];
	if (bin->size == size) {
		*block = bin->block;
		bin->block = NULL;
	}
	spin_unlock(&shard->lock);
	if (*block)
		counter_add_in_lane(gmm->counters, lane, used_counter(place), size);
	return s;
}

/* Returns the block that has no room: @block, another, or NULL. Caller holds the shard's lock. */
static struct block *cache_block(struct tcache *tcache, unsigned int number, enum gmm_place place,
				 struct block *block)
{
	struct tcache_bin *bin = bin_for(&tcache->shards[number], place, block->size);
	struct block *old = bin->block;

	if (bin->size != block->size && !old) {
		bin->size = block->size;
		return block;
	}
	*bin = (struct tcache_bin){ block->size, block };
	if (!(load_relaxed(&tcache->nonempty[place]) & 1U << number))
		tcache->nonempty[place] |= 1U << number;
	return old;
}

void tcache_put(struct gmm *gmm, struct storage *s)
{
	unsigned int lane = counter_lane(), number = lane % SHARDS;
	struct tcache_shard *shard = &gmm->tcache->shards[number];
	struct pool *pool = gmm->pools[s->place];
	struct block *block = s->block;
	bool idle = pool_recycles(pool, block) && fence_passed(&block->fence) &&
		    track_valid(&gmm->tracker, load_relaxed(&block->segment->handle));

	if (idle) {
		store_relaxed(&block->owner, 0);
		block->fence = block->inherited = (struct fence){};
		block_poison(block);
		counter_add_in_lane(gmm->counters, lane, used_counter(s->place), -block->size);
	}

	spin_lock(&shard->lock);
	if (idle)
		block = cache_block(gmm->tcache, number, s->place, block);
	if (shard->nr_slots < SLOTS && !id_exhausted(s)) {
		shard->slots[shard->nr_slots++] = s;
		s = NULL;
	}
	spin_unlock(&shard->lock);

	if (block && idle)
		pool_free_uncounted(pool, block);
	else if (block)
		pool_free(pool, block);
	if (s)
		id_free_slot(s);
}

/*
 * Caller holds the shard's lock, so a thread that sees its bit clear finds the blocks in the pool.
 */
static void drain_shard(struct gmm *gmm, unsigned int number, enum gmm_place place)
{
	struct tcache_bin *bins = gmm->tcache->shards[number].bins[place];

	for (struct tcache_bin *bin = bins; bin < bins + (1 << BIN_BITS); bin++) {
		if (bin->block)
			pool_free_uncounted(gmm->pools[place], bin->block);
		*bin = (struct tcache_bin){};
	}
	gmm->tcache->nonempty[place] &= ~(1U << number);
}

void tcache_shrink(struct gmm *gmm, enum gmm_place place, enum reclaim_level level)
{
	if (level != RECLAIM_IDLE)
		return;
	for (uint32_t left = gmm->tcache->nonempty[place]; left; left &= left - 1) {
		unsigned int number = __builtin_ctz(left);

		spin_lock(&gmm->tcache->shards[number].lock);
		drain_shard(gmm, number, place);
		spin_unlock(&gmm->tcache->shards[number].lock);
	}
}

int tcache_create(struct tcache **out)
{
	*out = aligned_alloc(_Alignof(struct tcache), sizeof(**out));
	if (!*out)
		return no_memory();
	memset(*out, 0, sizeof(**out));
	return 0;
}

void tcache_destroy(struct gmm *gmm)
{
	struct tcache *tcache = gmm->tcache;

	if (!tcache)
		return;
	tcache_shrink(gmm, GMM_HOST, RECLAIM_IDLE);
	tcache_shrink(gmm, GMM_DEVICE, RECLAIM_IDLE);
	for (struct tcache_shard *shard = tcache->shards; shard < tcache->shards + SHARDS; shard++)
		while (shard->nr_slots)
			id_free_slot(shard->slots[--shard->nr_slots]);
	free(tcache);
}
