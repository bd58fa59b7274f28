/* SPDX-License-Identifier: MIT */
/*
 * The registration cache keeps a region after its adoption is freed, for as long as gmm.ko reports
 * it valid and the budget allows.
 *
 * That adoption's slot becomes the region's cached slot. It stays a user of the region, but idle.
 * The next adoption of the same bytes finds it in a lock-free index and gives it a new id; freeing
 * that id makes it idle again. So a hit takes only the slot's lock and writes only the slot's first
 * cache line. The region is not updated, and eviction works out the LRU order later. Only a hit
 * with a different label takes regions.lock, to tell gmm.ko.
 */
#ifndef ADOPT_REGCACHE_H
#define ADOPT_REGCACHE_H

#include "core/lossy_index.h"
#include "storage/subrange.h"

struct region;
struct region_table;

/* Changed only under regions.lock, except @reaped_epoch. */
struct regcache {
	struct lossy_index index;
	_Atomic uint64_t reaped_epoch; /* the reaper has handled every event up to this epoch */
	uint64_t budget;
	uint64_t bytes; /* of the regions with a cached slot, idle or not */
	struct span *by_age;
};

/* Returns a new id, and swaps @labels as storage_publish() does; or 0 on a miss. */
gmm_id regcache_reuse(struct gmm *gmm, const struct adopt_key *key, struct storage_labels *labels);

/* For the rest, the caller holds regions.lock. */

/* Returns whether the cache would keep this region. */
bool regcache_admits(const struct region_table *regions, const struct region *region);
/* Tries to make a released user the cached slot. The region may be evicted at once. */
bool regcache_keep(struct region_table *regions, struct region *region, struct storage *s);
/* Evicts a region, which is released if it has no other user. */
void regcache_forget(struct region_table *regions, struct region *region);
/* Returns whether the cache is the region's only user. That can change at any moment. */
bool regcache_is_idle(struct region *region);

void regcache_shrink(struct region_table *regions, uint64_t bytes);
/* Evicts until about @bytes of pins are released. Returns whether any were. */
bool regcache_unpin(struct region_table *regions, uint64_t bytes);

#endif /* ADOPT_REGCACHE_H */
