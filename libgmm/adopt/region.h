/* SPDX-License-Identifier: MIT */
/*
 * A *region* is a stretch of adopted memory: one range in gmm.ko, its CUDA
 * registrations and its content version. Adoptions of exactly the same bytes
 * with the same flags are its *users*, and it lasts as long as it has one.
 * Without the module, a region that is registered takes no new user.
 * cache.h explains how it keeps one after the last gmm_free().
 *
 * A region of device memory has neither range nor registrations. The driver is
 * asked for its identity at each check.
 */
#ifndef ADOPT_REGION_H
#define ADOPT_REGION_H

#include <string.h>

#include "core/span.h"
#include "core/vec.h"
#include "adopt/regcache.h"

struct region {
	/* These never change. */
	struct span span; /* in regions.by_address, unless it is stale */
	uint32_t flags; /* as in its key, like @identity */
	uint64_t identity;
	uint32_t range_flags;

	_Atomic uint64_t version;
	atomic_bool overlapped; /* by another region, at any time */
	atomic_bool shared; /* likewise, by one of another context */

	/* Under regions.lock. */
	enum fate stale;
	uint64_t handle; /* 0 without the module */
	struct list users;
	struct list registrations;
	bool registered; /* as far as it ever can be */
	struct storage *cached_slot; /* the cache's, as is @age */
	struct span age;
	struct list link;
	/* Its range's. It does not change while a resident is parked, so a hit may read it. */
	char label[GMM_LABEL_SIZE];
};

struct region_table {
	struct gmm *gmm;
	size_t page;
	struct regcache cache;

	pthread_mutex_t lock __attribute__((aligned(CACHE_LINE))); /* guards the rest */
	struct span *by_address, *registrations;
	VEC(struct region *) by_slot;
	struct list all;
	struct reaper *reaper;
};

int region_table_create(struct gmm *gmm, uint64_t budget, struct region_table **out);
void region_table_destroy(struct region_table *regions);

/* Gives an unpublished slot that is the region's user, and takes it back. */
int region_attach(struct region_table *regions, const struct region_key *key, const char *label,
		  struct storage **out);
void region_detach(struct region_table *regions, struct storage *s);
/* Gives the range the label of a resident that has just been revived. */
void region_relabel(struct region_table *regions, struct storage *s);

/*
 * Asks the module about any event since the last call, and acts on the answer.
 * Returns an enum fate or a negative errno. A stale region that only the cache
 * was keeping is gone afterwards.
 */
int region_settle(struct region_table *regions, struct region *region, uint64_t *handle);
int region_revalidate_locked(struct region_table *regions, struct region *region);

/* Under regions.lock. Returns the user's slot, and releases the region if that was the last. */
void region_drop_user(struct region_table *regions, struct region *region, struct storage *s);

uint64_t region_version(struct region_table *regions, struct region *region);
void region_written(struct region_table *regions, struct region *region);
/* Visits each live adoption that overlaps the region, under its own context's regions.lock. */
void region_visit_sharers(struct region_table *regions, struct region *region,
			  void (*visit)(struct storage *s, void *arg), void *arg);
enum gmm_guarantee region_guarantee(const struct region *region);

/* A live adoption that holds @addr, or 0. */
gmm_id region_find_id(struct region_table *regions, const void *addr);

static inline bool region_has_label(const struct region *region, const char *label)
{
	return !strncmp(region->label, label ? label : "", sizeof(region->label) - 1);
}

/* The bytes of the pages that a stretch touches. */
static inline uint64_t page_bytes(const struct region_table *regions, uint64_t start, uint64_t end)
{
	return align_up(end, regions->page) - align_down(start, regions->page);
}

#endif /* ADOPT_REGION_H */
