/* SPDX-License-Identifier: MIT */
/*
 * A shrinker returns to the pools the memory that an upper layer holds without needing it.
 * pool/reclaim.c decides how far to go when an allocation fails.
 *
 * The shrinkers are a fixed array, so their order is explicit and calling them takes no lock.
 */
#ifndef CONTEXT_SHRINKER_H
#define CONTEXT_SHRINKER_H

#include <libgmm.h>

/* In order of cost. */
enum reclaim_level {
	RECLAIM_IDLE, /* take back what is already unused, without waiting for the device */
	RECLAIM_WAIT, /* wait for queued work that may hold freed storage */
	RECLAIM_CACHES, /* evict storage that is kept only for speed */
};

/* In calling order: what one shrinker frees may end up with a later one. */
enum shrinker_id {
	SHRINKER_CAST_CACHE,
	SHRINKER_STREAMS,
	SHRINKER_TCACHE,
	NR_SHRINKERS,
};

/*
 * Does the work of exactly @level, if it has any. It must cover @place and may do more. The
 * caller holds no stream's lock or later one, nor gmm.lock.
 */
typedef void (*shrinker_fn)(struct gmm *gmm, enum gmm_place place, enum reclaim_level level);

#endif /* CONTEXT_SHRINKER_H */
