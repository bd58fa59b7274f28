/* SPDX-License-Identifier: MIT */
/*
 * A *region* is a stretch of adopted memory: one range in gmm.ko, its CUDA
 * registrations and its content version. Adoptions of exactly the same bytes
 * with the same flags are its *users*. With the module, a region outlives them,
 * *idle*, until it goes stale or the cache's budget evicts it.
 *
 * Adopting an idle region and freeing it again take only the region's own lock,
 * and write nothing that other regions share. To allow that:
 *
 *  - A struct region is reused but never deallocated, so one that the lock-free
 *    hints return can be locked and then checked.
 *  - It parks its last user's id slot for the next.
 *  - It stays *listed* for eviction while in use, and only notes the time of
 *    each use. Eviction sorts that out when it gets there.
 *
 * Every idle region is listed, and the listed bytes stay within the budget.
 */
#ifndef STORAGE_REGION_H
#define STORAGE_REGION_H

#include "core/span.h"
#include "core/vec.h"
#include "storage/hints.h"
#include "storage/storage.h"

struct region_key {
	uint64_t start, end;
	uint32_t flags; /* enum gmm_adopt_flags */
};

struct region {
	/* What the lock guards is written under regions.lock too, except the last three. */
	struct spinlock lock;
	bool indexed; /* in the tree: neither stale nor released */
	bool listed;
	uint32_t flags;
	uint64_t handle; /* 0 without the module */
	struct list users;
	struct storage *parked;
	uint64_t used_at;
	struct span span; /* its bounds are under the lock too */

	_Atomic uint64_t version;
	atomic_bool overlapped; /* by another region, at any time */

	/* Under regions.lock. */
	bool registered; /* as far as it ever can be */
	uint32_t range_flags;
	enum fate fate;
	struct span age; /* in regions.by_age, while listed */
	struct list registrations;
	struct list link; /* in regions.all or regions.spare */
} __attribute__((aligned(64)));

struct regions {
	struct gmm *gmm;
	struct hints hints;
	_Atomic uint64_t clock;
	uint64_t budget;
	size_t page;

	pthread_mutex_t lock __attribute__((aligned(64))); /* guards the rest */
	struct span *by_address, *by_age, *registrations;
	VEC(struct region *) by_slot;
	uint64_t listed_bytes;
	struct list all, spare;
	struct reaper *reaper;
};

int regions_create(struct gmm *gmm, uint64_t budget, struct regions **out);
void regions_destroy(struct regions *regions);

/* Each gives an unpublished slot that is the region's user. The first is the fast path. */
struct storage *region_attach_cached(struct regions *regions, const struct region_key *key);
int region_attach(struct regions *regions, const struct region_key *key, const char *label,
		  struct storage **out);
/* Takes the slot back. */
void region_detach(struct regions *regions, struct storage *s);

/*
 * Asks the module about any event since the last call, and acts on the answer.
 * Returns an enum fate or a negative errno. A stale idle region is released.
 */
int region_settle(struct regions *regions, struct region *region, uint64_t *handle);
int region_settle_locked(struct regions *regions, struct region *region);

bool region_idle(struct region *region);
void region_written(struct regions *regions, struct region *region);
enum gmm_guarantee region_guarantee(const struct regions *regions, const struct region *region);

/* A live adoption that holds @addr, or 0. */
gmm_id regions_find(struct regions *regions, const void *addr);

static inline struct region *to_region(struct span *span)
{
	return container_of(span, struct region, span);
}

#endif /* STORAGE_REGION_H */
