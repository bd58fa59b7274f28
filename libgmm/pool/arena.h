/* SPDX-License-Identifier: MIT */
/*
 * An arena is a sparse segment of the device pool with a heap of its own, so its blocks serve no
 * other request. That heap allocates addresses; memory is committed when a block is allocated, and
 * stays committed. The struct is freed with its segment.
 */
#ifndef POOL_ARENA_H
#define POOL_ARENA_H

#include "core/vec.h"
#include "pool/pool.h"

/* Serialises the launches of graphs that share memory. */
struct launch_order {
	pthread_mutex_t lock; /* held across a launch */
	struct fence last_launch;
};

struct gmm_arena {
	struct gmm *gmm;
	struct segment *segment;
	_Atomic size_t refs; /* the caller's, and one for each block and each graph */
	_Atomic uint64_t frontier; /* no storage has ever been at or above this address */
	struct launch_order launch_order;
	struct zone blocks;
};

typedef VEC(gmm_id) id_vec;

/* Returns a reference to the arena that contains @addr, or NULL. */
struct gmm_arena *arena_at(struct gmm *gmm, uint64_t addr);
void arena_put(struct gmm_arena *arena);

static inline bool arena_has(const struct gmm_arena *arena, uint64_t addr)
{
	return arena && addr >= arena->segment->span.start && addr < arena->segment->span.end;
}

/* Checks that @arena, which may be NULL, can hold storage of this context and place. */
int arena_check(const struct gmm_arena *arena, const struct gmm *gmm, uint32_t place);
/* Allocates at @addr, or anywhere if that is 0, without reclaiming. Free with pool_free(). */
int arena_take(struct gmm_arena *arena, uint64_t addr, size_t size, struct block **out);
/* Appends the ids of its storages in address order. Some may be dead. */
int arena_list(struct gmm_arena *arena, id_vec *ids);

#endif /* POOL_ARENA_H */
