/* SPDX-License-Identifier: MIT */
/*
 * An arena is a sparse segment of the device pool with a heap of its own, so that
 * its blocks serve nobody else. That heap deals out addresses; memory is mapped
 * under a block when it is taken, and stays. The struct goes with its segment.
 */
#ifndef POOL_ARENA_H
#define POOL_ARENA_H

#include "core/vec.h"
#include "pool/pool.h"

/* Graphs that share memory take turns. */
struct launch_order {
	pthread_mutex_t lock; /* held across a launch */
	struct fence last_launch;
};

struct gmm_arena {
	struct gmm *gmm;
	struct segment *segment;
	_Atomic size_t refs; /* the caller's, and one for each block and each graph */
	_Atomic uint64_t frontier; /* no storage has ever lain at or above this address */
	struct launch_order launch_order;
	struct zone blocks;
};

typedef VEC(gmm_id) id_vec;

/* A reference to the arena that has this address, or NULL. */
struct gmm_arena *arena_at(struct gmm *gmm, uint64_t addr);
void arena_put(struct gmm_arena *arena);

static inline bool arena_has(const struct gmm_arena *arena, uint64_t addr)
{
	return arena && addr >= arena->segment->span.start && addr < arena->segment->span.end;
}

/* That a caller's @arena, which may be NULL, can take storage of this context and place. */
int arena_check(const struct gmm_arena *arena, const struct gmm *gmm, uint32_t place);
/* A block at @addr, or anywhere if that is 0. pool_free() takes it back. */
int arena_take(struct gmm_arena *arena, uint64_t addr, size_t size, struct block **out);
/* Its storage, by address. Some may be dead. */
int arena_list(struct gmm_arena *arena, id_vec *ids);

#endif /* POOL_ARENA_H */
