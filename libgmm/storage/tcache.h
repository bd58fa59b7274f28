/* SPDX-License-Identifier: MIT */
/*
 * The thread cache lets threads that allocate the same sizes repeatedly avoid the locks of the pool
 * and of the id table. Each thread uses one shard, with a few free slots and blocks, and shares it
 * only when there are many threads.
 *
 * The pool counts a cached block as in use. So the cache is drained before a pool grows, sets a new
 * peak or is queried, and it costs no memory. The published counters count the block as free while
 * it is cached.
 */
#ifndef STORAGE_TCACHE_H
#define STORAGE_TCACHE_H

#include "pool/pool.h"
#include "storage/storage.h"

int tcache_create(struct tcache **out);
/* Returns all blocks to the pools, and all slots to the id table. */
void tcache_destroy(struct gmm *gmm);

/* Returns a slot, and sets *@block to one of exactly @size bytes. Either may be NULL. */
struct storage *tcache_take(struct gmm *gmm, enum gmm_place place, size_t size,
			    struct block **block);
/* Takes ownership of the slot and the block of owned storage that is dead and not held. */
void tcache_put(struct gmm *gmm, struct storage *s);
/* The shrinker: returns all cached blocks of @place to the pool. */
void tcache_shrink(struct gmm *gmm, enum gmm_place place, enum reclaim_level level);

#endif /* STORAGE_TCACHE_H */
