/* SPDX-License-Identifier: MIT */
/*
 * Lock order, outermost first:
 *
 *	gmm_graph_cache.lock, gmm_graph.lock, turn.lock,
 *	gmm_stream.lock, capture.lock, gmm.observer_lock, regions.lock,
 *	pool.reserve_lock, a stash's shelf, pool.lock, the id table's lock,
 *	the recorder's lock, storage.lock
 *
 * The order is the same whichever contexts the locks belong to, and no thread holds the stream
 * locks, observer locks or regions.lock of two contexts at once. The lock in peers.c comes last.
 */
#ifndef CONTEXT_CONTEXT_H
#define CONTEXT_CONTEXT_H

#include <libgmm.h>

#include "core/counters.h"
#include "core/error.h"
#include "core/list.h"
#include "core/span.h"
#include "core/thread.h"
#include "device/device.h"
#include "track/track.h"

/* Something that an upper layer made, and that gmm_close() must destroy. */
struct dependant {
	struct list link;
	void (*destroy)(struct dependant *dependant); /* calls context_remove() */
};

/* Storage that an upper layer keeps only for speed. These are called under no lock but a graph's. */
struct hoard {
	/* Frees what it has given up at moments when it could not. */
	void (*tidy)(struct hoard *hoard);
	/* Frees all that it can in one place. */
	void (*give_up)(struct hoard *hoard, enum gmm_place place);
};

/* The words of $GMM_DEBUG. */
enum {
	DEBUG_NOCACHE = 1 << 0,
	DEBUG_VERIFY = 1 << 1,
};

struct gmm {
	struct tracker tracker;
	unsigned int forks; /* id_forks() when it was opened */
	unsigned int debug; /* DEBUG_* */
	struct workers *workers;
	struct device *device;
	struct pool *pools[2]; /* by enum gmm_place */
	struct tcache *tcache;
	union counter_page *counters;
	struct region_table *regions;
	struct hoard *_Atomic hoard; /* the cast cache, once it is used; set under @lock */
	struct saver *_Atomic saver; /* of asynchronous saves, likewise */
	struct gmm_stream *_Atomic streams; /* a list that only grows */

	pthread_mutex_t observer_lock; /* see struct observer */
	struct span *subranges; /* the live ones, under that lock; see child.h */
	atomic_bool has_shared; /* storage, now or at any earlier time */
	_Atomic size_t shared_deferred; /* how many of those are freed and still held */

	/* See peers.h. */
	uint64_t serial; /* never repeats in a process */
	struct list peers;
	atomic_uint peer_refs;

	pthread_mutex_t lock; /* guards the rest, and additions to @streams */
	struct list dependants, kernels, images;
};

/* Every public call starts here. */
int context_check(const struct gmm *gmm);
bool context_inherited(const struct gmm *gmm);

void context_add(struct gmm *gmm, struct dependant *dependant);
void context_remove(struct gmm *gmm, struct dependant *dependant);

static inline void context_tidy(struct gmm *gmm)
{
	struct hoard *hoard = load_acquire(&gmm->hoard);

	if (hoard)
		hoard->tidy(hoard);
}

#endif /* CONTEXT_CONTEXT_H */
