/* SPDX-License-Identifier: MIT */
/*
 * The registration cache keeps a region after its adoption is freed, for as long
 * as the module vouches for it and the budget allows.
 *
 * It does so by making that adoption's slot the region's *resident*. The slot
 * stays a user, *parked*, and the next adoption of the same bytes finds it by a
 * lock-free hint and gives it a new id; freeing that id parks it again. So a hit
 * takes only the slot's own lock and writes only the slot's first cache line.
 * The region hears of neither, and eviction sorts out later what was used when.
 * Only a hit that brings another label takes regions.lock, to tell the module.
 */
#ifndef ADOPT_REGCACHE_H
#define ADOPT_REGCACHE_H

#include "adopt/regcache_index.h"
#include "storage/subrange.h"

struct region;
struct region_table;

/* Changed only under regions.lock, except @swept. */
struct regcache {
	struct regcache_index index;
	_Atomic uint64_t
		reaped_epoch; /* the epoch up to which the reaper has settled every change */
	uint64_t budget;
	uint64_t bytes; /* of the regions with a resident, parked or not */
	struct span *by_age;
};

/* The new id, which has taken @notes over; or 0 on a miss. */
gmm_id regcache_reuse(struct gmm *gmm, const struct adopt_key *key, struct storage_labels *labels);

/* The rest run under regions.lock. */

/* Whether it is a region that the cache would keep. */
bool regcache_admits(const struct region_table *regions, const struct region *region);
/* Makes a user that is leaving the resident, if it can. The region may be evicted at once. */
bool regcache_keep(struct region_table *regions, struct region *region, struct storage *s);
/* Stops keeping a region, which is released if it has no other user. */
void regcache_forget(struct region_table *regions, struct region *region);
/* Whether the cache is a region's only user. That can change at any moment. */
bool regcache_is_idle(struct region *region);

void regcache_shrink(struct region_table *regions, uint64_t bytes);
/* Evicts until about @bytes of pins are released. Returns whether any were. */
bool regcache_unpin(struct region_table *regions, uint64_t bytes);

#endif /* ADOPT_REGCACHE_H */
