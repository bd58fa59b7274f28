/* SPDX-License-Identifier: MIT */
/*
 * A region is a range of adopted memory: one range in gmm.ko, its CUDA registrations and its
 * content version. Adoptions of exactly the same bytes with the same flags are its users, and it
 * exists as long as it has one. Without gmm.ko, a registered region takes no new user. regcache.h
 * explains how it keeps a user after the last gmm_free().
 *
 * A region of device memory has neither a range in gmm.ko nor registrations. Each check asks the
 * driver for its identity.
 */
#ifndef ADOPT_REGION_H
#define ADOPT_REGION_H

#include <string.h>

#include "adopt/regcache.h"
#include "adopt/registration.h"
#include "core/span.h"
#include "core/vec.h"

struct region {
	/* These never change. */
	struct span span; /* in regions.by_address, unless it is stale */
	uint32_t flags; /* as in its key, like @identity */
	uint64_t identity;
	uint32_t range_flags;

	_Atomic uint64_t version;
	atomic_bool overlapped; /* by another region, at any time */
	atomic_bool shared; /* overlapped by a region of another context, at any time */

	/* Guarded by regions.lock. */
	enum stale_reason stale;
	uint64_t handle; /* 0 without the module */
	struct list users;
	struct list registrations; /* its ownerships; see registration.c */
	bool registered; /* no more of it can ever be registered */
	struct storage *cached_slot; /* managed by the cache, as is @age */
	struct span age;
	struct list link;
	/* The label in gmm.ko. Constant while the cached slot is idle, so a hit may read it. */
	char label[GMM_LABEL_SIZE];
};

struct region_table {
	struct gmm *gmm;
	size_t page;
	struct regcache cache;

	pthread_mutex_t lock __attribute__((aligned(CACHE_LINE))); /* guards the rest */
	struct span *by_address;
	VEC(struct region *) by_slot;
	struct list all;
	struct reaper *reaper;
};

/* The backing of a region's users. */
extern const struct backing_ops region_backing_ops;

static inline struct region_table *regions_of(const struct storage *s)
{
	return load_relaxed(&s->gmm)->regions;
}

int region_table_create(struct gmm *gmm, uint64_t budget, struct region_table **out);
void region_table_destroy(struct region_table *regions);

/* Finds or creates the region for @key. *@out is an unpublished slot that is its new user. */
int region_attach(struct region_table *regions, const struct adopt_key *key, const char *label,
		  struct storage **out);
/* Sets the label of the range in gmm.ko to that of a cached slot that has just been reused. */
void region_relabel(struct region_table *regions, struct storage *s);

/*
 * Asks gmm.ko about events since the last call, and acts on the answer. Returns an enum
 * stale_reason or a negative errno. A stale region that only the cache was keeping is released.
 * Caller holds regions.lock.
 */
int region_revalidate_locked(struct region_table *regions, struct region *region);
/* Frees the user's slot, and releases the region after its last. Caller holds regions.lock. */
void region_drop_user(struct region_table *regions, struct region *region, struct storage *s);

/* Sets @shared in a new region and in those of other contexts that overlap it, if any do. */
void region_mark_shared(struct region_table *regions, struct region *region);
/* Increments the version of the region of @s, and of every region that overlaps it. */
void region_written(struct storage *s);
/* Visits each live adoption that overlaps the region, under its own context's regions.lock. */
void region_visit_aliases(struct region_table *regions, struct region *region,
			  void (*visit)(struct storage *s, void *arg), void *arg);

/* Starts the reaper thread unless it is running. Caller holds regions.lock. */
int region_start_reaper(struct region_table *regions);
void region_stop_reaper(struct region_table *regions);

/* Adopts held storage of another context, which is @on_peer if it is on another GPU. */
int adopt_for_copy(struct gmm *gmm, struct storage *theirs, bool on_peer, gmm_id *out);

/* Returns a live adoption that contains @addr, or 0. */
gmm_id region_find_id(struct region_table *regions, const void *addr);

static inline bool region_has_label(const struct region *region, const char *label)
{
	return !strncmp(region->label, label ? label : "", sizeof(region->label) - 1);
}

/* Returns the size of the pages that a range touches. */
static inline uint64_t page_bytes(const struct region_table *regions, uint64_t start, uint64_t end)
{
	return align_up(end, regions->page) - align_down(start, regions->page);
}

#endif /* ADOPT_REGION_H */
