/* SPDX-License-Identifier: MIT */
/*
 * The *stash* lets threads that allocate the same sizes again and again do so
 * without meeting at a pool's lock or the id table's. Each thread has a shelf,
 * which it shares only when there are many, with a few dead slots and blocks.
 *
 * To its pool a stashed block is in use. So the stash is drained before a pool
 * grows, sets a new peak or is reported on, and costs no memory. The published
 * counters take it for free, from when it enters a box until it leaves.
 */
#ifndef STORAGE_TCACHE_H
#define STORAGE_TCACHE_H

#include "pool/pool.h"
#include "storage/storage.h"

int tcache_create(struct tcache **out);
/* Returns what is left to the pools and the id table. */
void tcache_destroy(struct gmm *gmm);

/* A slot, and a block of exactly @size bytes. Either may be NULL. */
struct storage *tcache_take(struct gmm *gmm, enum gmm_place place, size_t size,
			    struct block **block);
/* Takes over the slot and the block of owned storage that is dead and not held. */
void tcache_put(struct gmm *gmm, struct storage *s);
/* The shrinker: returns all cached blocks of @place to the pool. */
void tcache_shrink(struct gmm *gmm, enum gmm_place place, enum reclaim_level level);

#endif /* STORAGE_TCACHE_H */
