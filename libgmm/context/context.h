/* SPDX-License-Identifier: MIT */
/*
 * The context, struct gmm.
 *
 * Lock order, outermost first:
 *
 *	gmm_arena.sleep_lock, gmm_graph_cache.lock, gmm_graph.lock, launch_order.lock,
 *	gmm_stream.lock, capture.lock, gmm.observer_lock, regions.lock,
 *	the lock in adopt/registration.c, pool.reserve_lock, gmm_arena.unwritten_lock,
 *	tcache_shard.lock, pool.lock, the id table's lock, the recorder's lock, storage.lock
 *
 * The order is the same whichever contexts the locks belong to, and no thread holds the stream
 * locks, observer locks or regions.lock of two contexts at once. The lock in peers.c is last.
 */
#ifndef CONTEXT_CONTEXT_H
#define CONTEXT_CONTEXT_H

#include <libgmm.h>

#include "context/shrinker.h"
#include "core/counters.h"
#include "core/error.h"
#include "core/fork.h"
#include "core/list.h"
#include "core/span.h"
#include "core/thread.h"
#include "device/device.h"
#include "track/track.h"

/* Why a storage, a region or a segment is no longer valid. */
enum stale_reason {
	STALE_NONE,
	STALE_FREED = GMM_FATE_FREED,
	STALE_UNMAPPED = GMM_FATE_UNMAPPED,
	STALE_REPLACED = GMM_FATE_REPLACED,
	STALE_DISTURBED = GMM_FATE_DISTURBED,
	STALE_RELEASED = GMM_FATE_RELEASED,
	STALE_ORPHANED = GMM_FATE_ORPHANED,
	STALE_MODIFIED = GMM_FATE_MODIFIED,
};

/* An object of an upper layer that gmm_close() must destroy. */
struct context_child {
	struct list link;
	void (*destroy)(struct context_child *child); /* calls context_remove() */
};

/* The options in $GMM_DEBUG. */
enum {
	DEBUG_NOCACHE = 1 << 0,
	DEBUG_VERIFY = 1 << 1,
};

struct gmm {
	struct tracker tracker;
	unsigned int forks; /* context_forks when it was opened */
	unsigned int debug; /* DEBUG_* */
	struct workers *workers;
	struct device *device;
	struct pool *pools[2]; /* by enum gmm_place */
	struct tcache *tcache;
	union counter_page *counters;
	struct region_table *regions;
	struct cast_cache *_Atomic cast_cache; /* created at its first use, under @lock */
	struct save_queue *_Atomic save_queue; /* of asynchronous saves; created the same way */
	struct gmm_stream *_Atomic streams; /* a list that only grows */
	_Atomic shrinker_fn shrinkers[NR_SHRINKERS]; /* each is NULL until its owner exists */

	pthread_mutex_t observer_lock; /* see storage/observer.h */
	struct span *subranges; /* the live ones, under @observer_lock; see storage/subrange.h */
	struct span *mapped; /* each live struct mapped_range, under the same lock */
	atomic_bool has_mapped; /* now or earlier; spares adoptions that lock */
	atomic_bool has_shared; /* another context has, or has had, a sub-range of its storage */
	_Atomic size_t shared_deferred; /* how many such storages are freed and still held */

	/* See peers.h. */
	uint64_t serial; /* never repeats in a process */
	struct list peers;
	atomic_uint peer_refs;

	_Atomic uint64_t lru_clock; /* see storage_set_idle(); written under regions.lock */

	pthread_mutex_t lock; /* guards the rest, and additions to @streams */
	struct list children, loaders, kernels, images;
};

/* The number of forks between the process that called peers_init() and this one. */
extern unsigned int context_forks __attribute__((visibility("hidden")));

/* Returns whether @gmm was opened before a fork(), in an ancestor of this process. */
static inline bool context_inherited(const struct gmm *gmm)
{
	return gmm->forks != context_forks;
}

/* Fails if @gmm is NULL or inherited. Every public call starts with this. */
static inline int context_check(const struct gmm *gmm)
{
	if (unlikely(!gmm))
		return fail(-EINVAL, "the context is NULL");
	if (unlikely(context_inherited(gmm)))
		return fail(-ECHILD, "the context belongs to the parent process; open a new one");
	return 0;
}

static inline int check_place(uint32_t place)
{
	if (place != GMM_HOST && place != GMM_DEVICE)
		return fail(-EINVAL, "invalid place %u; choose GMM_HOST or GMM_DEVICE", place);
	return 0;
}

void context_add(struct gmm *gmm, struct context_child *child,
		 void (*destroy)(struct context_child *child));
void context_remove(struct gmm *gmm, struct context_child *child);

/* Calls all shrinkers at @level, then at each lower level. See shrinker_fn for the locks. */
void context_reclaim(struct gmm *gmm, enum gmm_place place, enum reclaim_level level);

/* Calls one shrinker, if it is registered. */
static inline void context_shrink(struct gmm *gmm, enum shrinker_id which, enum gmm_place place,
				  enum reclaim_level level)
{
	shrinker_fn shrink = load_acquire(&gmm->shrinkers[which]);

	if (shrink)
		shrink(gmm, place, level);
}

/*
 * Frees, in both places, the cached casts that were evicted under a lock that ruled out freeing
 * them. Caller holds no lock, except perhaps a graph's.
 */
static inline void context_tidy(struct gmm *gmm)
{
	context_shrink(gmm, SHRINKER_CAST_CACHE, GMM_HOST, RECLAIM_IDLE);
}

#endif /* CONTEXT_CONTEXT_H */
