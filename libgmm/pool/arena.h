/* SPDX-License-Identifier: MIT */
/*
 * An arena is a sparse segment of the device pool with a heap of its own, so its blocks serve no
 * other request. That heap allocates addresses; memory is committed when a block is allocated, and
 * stays committed until the arena sleeps. The struct is freed with its segment.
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
	struct segment_source source;
	struct zone blocks;

	/*
	 * A job counts itself in @users and then reads @asleep, and a sleep sets @asleep and then
	 * waits for @users. So one of them sees the other.
	 */
	atomic_bool asleep;
	_Atomic size_t users;
	_Atomic uint64_t generation; /* how often it has woken */
	VEC(struct span) dropped_chunks; /* while it is asleep; under reserve_lock */

	/* See stream/unwritten.h. */
	pthread_mutex_t unwritten_lock;
	struct span *unwritten;
	atomic_bool has_unwritten;

	/* See sleep/sleep.h. */
	pthread_mutex_t sleep_lock;
	struct sleep_state *sleep;
	void (*release_sleep)(struct gmm_arena *arena);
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

/* Keeps an arena, or NULL, from sleeping until arena_end_use(). Returns -ENXIO if it is asleep. */
int arena_begin_use(struct gmm_arena *arena);
void arena_end_use(struct gmm_arena *arena);

/* Frees the struct and destroys its segment. Caller holds reserve_lock. */
void arena_free(struct gmm_arena *arena);
/* Makes sure that the next arena_unmap() cannot fail. The arena is asleep. */
int arena_prepare_unmap(struct gmm_arena *arena);
/* Releases all physical memory of an arena that is asleep and idle. */
void arena_unmap(struct gmm_arena *arena);
/* Maps new memory where it is still in use, in the same chunks. After a failure, unmap it again. */
int arena_remap(struct gmm_arena *arena);

#endif /* POOL_ARENA_H */
