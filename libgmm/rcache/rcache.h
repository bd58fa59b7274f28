/* SPDX-License-Identifier: MIT */
/*
 * The registration cache for a caller's resource.
 *
 * An entry is in the tree from before its register callback until after its deregister callback, so
 * that an exclusive cache sees every conflict. In between it is held, cached, or both. Whoever takes
 * away the last of those owns the entry, and deregisters it after dropping the lock.
 *
 * Entries are reused but never freed while the cache exists. So a hit may read any entry that the
 * index suggests, and trusts what it reads once it holds the entry.
 */
#ifndef RCACHE_RCACHE_H
#define RCACHE_RCACHE_H

#include <libgmm/rcache.h>

#include "core/error.h"
#include "core/list.h"
#include "core/lossy_index.h"
#include "core/span.h"
#include "core/thread.h"
#include "core/vec.h"
#include "track/track.h"

/* An entry's state: these bits, above the number of holds. */
#define RCACHE_CACHED (1ULL << 63)
#define RCACHE_REFERENCED (1ULL << 62) /* it has had a hit since eviction last passed it */
#define RCACHE_HOLDS (RCACHE_REFERENCED - 1)

/*
 * All that a hit touches. Only @state changes while it is held or cached. A hit reads the address
 * and the size before it has a hold, so they are stored atomically.
 */
struct rcache_entry {
	struct gmm_registration public;
	_Atomic uint64_t state;
	uint64_t handle; /* in gmm.ko, or 0 */
	struct rcache_node *node;
} __attribute__((aligned(CACHE_LINE)));

/* The rest of an entry, under the cache's lock. */
struct rcache_node {
	struct span pages;
	struct list link; /* in the cache's @by_age or @unused, or in its owner's list */
	struct rcache_entry *entry;
	uint64_t handle; /* the entry's, as revalidation has left it */
	uint32_t number;
};

/* Entry n is in chunk floor(log2(n)), so that a large cache is in a few huge allocations. */
#define RCACHE_CHUNKS LOSSY_INDEX_BITS

struct gmm_rcache {
	struct tracker tracker;
	struct gmm_rcache_opts opts;
	char label[GMM_LABEL_SIZE];
	unsigned int forks; /* rcache_forks when it was created */
	size_t page;
	struct lossy_index index; /* from a page to an entry that may contain it */
	struct rcache_entry *_Atomic chunks[RCACHE_CHUNKS];

	pthread_mutex_t lock __attribute__((aligned(2 * CACHE_LINE))); /* guards the rest */
	pthread_cond_t settled; /* a callback has returned */
	void *allocations[RCACHE_CHUNKS];
	uint32_t last_number;
	struct span *tree;
	struct list by_age; /* the cached entries, in the order of eviction */
	struct list unused;
	VEC(struct rcache_node *) by_slot;
	size_t dying; /* entries that are neither held nor cached any more, and are still in the tree */
	struct gmm_rcache_info info;

	pthread_t reaper;
	int stop_fd; /* -1 without the reaper */
};

/* The number of forks between the process that first created a cache and this one. */
extern unsigned int rcache_forks __attribute__((visibility("hidden")));

static inline int rcache_check(const struct gmm_rcache *cache)
{
	if (unlikely(!cache))
		return fail(-EINVAL, "the cache is NULL");
	if (unlikely(cache->forks != rcache_forks))
		return fail(-ECHILD, "the cache belongs to the parent process; create a new one");
	return 0;
}

static inline uint64_t rcache_hash(const struct gmm_rcache *cache, uint64_t addr)
{
	return hash_u64(align_down(addr, cache->page));
}

/* Returns NULL if the calling thread cannot see the entry's chunk yet. */
static inline struct rcache_entry *rcache_entry_at(struct gmm_rcache *cache, uint32_t number)
{
	const unsigned int log = 31 - __builtin_clz(number);
	struct rcache_entry *chunk = load_acquire(&cache->chunks[log]);

	return chunk ? chunk + (number - (1U << log)) : NULL;
}

static inline bool rcache_serves(const struct gmm_registration *has,
				 const struct gmm_registration *want)
{
	return (uintptr_t)has->addr <= (uintptr_t)want->addr &&
	       (uintptr_t)want->addr + want->bytes <= (uintptr_t)has->addr + has->bytes &&
	       !(want->access & ~has->access);
}

static inline struct rcache_node *rcache_node_of(struct span *pages)
{
	return container_of(pages, struct rcache_node, pages);
}

static inline bool rcache_is_cached(const struct rcache_node *node)
{
	return load_relaxed(&node->entry->state) & RCACHE_CACHED;
}

/* entry.c. The caller of each holds the lock. @dead collects the entries that it comes to own. */

/* Puts an entry for @range in the tree, neither held nor cached. Returns NULL if out of memory. */
struct rcache_node *rcache_add(struct gmm_rcache *cache, const struct gmm_registration *range);
/* Takes an entry that is not registered out of the tree. */
void rcache_remove(struct gmm_rcache *cache, struct rcache_node *node);
/* Stops caching an entry, and increments *@counter. Returns whether it was idle. */
bool rcache_drop(struct gmm_rcache *cache, struct rcache_node *node, uint64_t *counter,
		 struct list *dead);
/* Returns whether a cached entry's pages are unchanged, and drops it otherwise. */
bool rcache_revalidate(struct gmm_rcache *cache, struct rcache_node *node, struct list *dead);
/* Evicts the idle entry that has gone unused the longest. Returns false if there is none. */
bool rcache_evict_one(struct gmm_rcache *cache, struct list *dead);
/* Deregisters and removes the entries in @dead. Drops the lock meanwhile. */
void rcache_release(struct gmm_rcache *cache, struct list *dead);
/* Calls the register callback. Drops the lock meanwhile. */
int rcache_register(struct gmm_rcache *cache, struct gmm_registration *registration);
/* Waits for another thread's callback. Returns false in a callback, which that may be waiting for. */
bool rcache_wait(struct gmm_rcache *cache);

/* miss.c */

/* Holds an entry for @want, where the index has suggested none. Takes the lock. */
int rcache_get_slow(struct gmm_rcache *cache, const struct gmm_registration *want,
		    struct rcache_entry **out);

/* reaper.c */

int rcache_start_reaper(struct gmm_rcache *cache);
void rcache_stop_reaper(struct gmm_rcache *cache);

#endif /* RCACHE_RCACHE_H */
