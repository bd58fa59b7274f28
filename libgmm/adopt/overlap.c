// SPDX-License-Identifier: MIT
/* Regions that overlap, in one context or in several: a write to one is a write to the others. */
#include "adopt/region.h"
#include "context/peers.h"

typedef void (*overlap_fn)(struct region *region, struct region *other, void *arg);

/* Calls @fn, under regions.lock, for each of @regions that overlaps @region, even itself. */
static void visit_overlaps(struct region_table *regions, struct region *region, overlap_fn fn,
			   void *arg)
{
	struct span *other;

	pthread_mutex_lock(&regions->lock);
	span_for_each(other, regions->by_address, region->span.start, region->span.end)
		fn(region, container_of(other, struct region, span), arg);
	pthread_mutex_unlock(&regions->lock);
}

/*
 * Calls visit_overlaps() in every other context. Caller has a user of @region, and no regions.lock.
 */
static void visit_peers(struct region_table *regions, struct region *region, overlap_fn fn,
			void *arg)
{
	struct gmm *peer;

	for_each_peer(peer, regions->gmm)
		visit_overlaps(peer->regions, region, fn, arg);
}

static void mark_shared(struct region *region, struct region *other, void *arg)
{
	region->shared = other->shared = true;
}

void region_mark_shared(struct region_table *regions, struct region *region)
{
	visit_peers(regions, region, mark_shared, NULL);
}

static void increment_version(struct region *region, struct region *other, void *arg)
{
	if (other != region)
		other->version++;
}

void region_written(struct storage *s)
{
	struct region_table *regions = regions_of(s);
	struct region *region = s->region;

	region->version++;
	if (region->overlapped)
		visit_overlaps(regions, region, increment_version, NULL);
	if (region->shared)
		visit_peers(regions, region, increment_version, NULL);
}

struct alias_visitor {
	void (*visit)(struct storage *s, void *arg);
	void *arg;
};

static void visit_users(struct region *region, struct region *other, void *arg)
{
	const struct alias_visitor *visitor = arg;
	struct storage *user;

	list_for_each_entry(user, &other->users, link)
		if (load_acquire(&user->live))
			visitor->visit(user, visitor->arg);
}

void region_visit_aliases(struct region_table *regions, struct region *region,
			  void (*visit)(struct storage *s, void *arg), void *arg)
{
	struct alias_visitor visitor = { visit, arg };

	visit_overlaps(regions, region, visit_users, &visitor);
	if (region->shared)
		visit_peers(regions, region, visit_users, &visitor);
}
