// SPDX-License-Identifier: MIT
#include "adopt/region.h"
#include "storage/id.h"

_Static_assert(ID_INDEX_BITS <= LOSSY_INDEX_BITS, "an index entry is a slot's index");

static uint64_t key_hash(uint64_t start, uint64_t end, uint64_t flags)
{
	return hash_u64(start ^ (end - start) << 40 ^ (end - start) ^ flags << 62);
}

static uint64_t region_hash(const struct region *region)
{
	return key_hash(region->span.start, region->span.end, region->flags);
}

static uint64_t footprint(const struct region_table *regions, const struct region *region)
{
	return page_bytes(regions, region->span.start, region->span.end);
}

/* While the reaper is up to date no stale region is cached, which saves a CPU cache miss. */
static bool is_valid(struct gmm *gmm, struct storage *s)
{
	return load_acquire(gmm->tracker.epoch) ==
		       load_acquire(&gmm->regions->cache.reaped_epoch) ||
	       track_valid(&gmm->tracker, load_relaxed(&s->handle));
}

/* If neither side has labels, the region's cache lines are not touched. */
static bool brings_new_label(const struct storage *s, const struct storage_labels *labels)
{
	return ((s->state & STORAGE_LABELED) || labels->label) &&
	       !region_has_label(s->region, labels->label);
}

static gmm_id reuse(struct gmm *gmm, struct storage *s, const struct adopt_key *key,
		    struct storage_labels *labels)
{
	bool relabel;
	gmm_id id;

	spin_lock(&s->lock);
	if (unlikely(!(s->state & STORAGE_IDLE) || load_relaxed(&s->gmm) != gmm ||
		     (uintptr_t)s->addr != key->start || s->size != key->end - key->start ||
		     s->adopt_flags != key->flags || !is_valid(gmm, s))) {
		spin_unlock(&s->lock);
		return 0;
	}
	relabel = brings_new_label(s, labels);
	id = storage_assign_id(s, labels);
	spin_unlock(&s->lock);

	if (unlikely(relabel))
		region_relabel(gmm->regions, s);
	counter_add(gmm->counters, GMM_COUNTER_REGISTRATION_HITS, 1);
	return id;
}

gmm_id regcache_reuse(struct gmm *gmm, const struct adopt_key *key, struct storage_labels *labels)
{
	uint64_t hash = key_hash(key->start, key->end, key->flags);
	uint32_t index = 0;

	while ((index = lossy_index_next(&gmm->regions->cache.index, hash, index))) {
		struct storage *s = id_slot(index);
		gmm_id id = s ? reuse(gmm, s, key, labels) : 0;

		if (id)
			return id;
	}
	return 0;
}

static void insert_by_age(struct regcache *cache, struct region *region, uint64_t when)
{
	region->age.start = when;
	region->age.end = when + 1;
	span_insert(&cache->by_age, &region->age);
}

static void add_to_index(struct regcache *cache, const struct region *region)
{
	struct span *age;

	if (lossy_index_grow(&cache->index)) {
		span_for_each(age, cache->by_age, 0, UINT64_MAX) {
			const struct region *other = container_of(age, struct region, age);

			lossy_index_add(&cache->index, region_hash(other),
					other->cached_slot->index);
		}
	}
	lossy_index_add(&cache->index, region_hash(region), region->cached_slot->index);
}

bool regcache_admits(const struct region_table *regions, const struct region *region)
{
	return region->handle && region->stale == STALE_NONE &&
	       footprint(regions, region) <= regions->cache.budget;
}

bool regcache_keep(struct region_table *regions, struct region *region, struct storage *s)
{
	struct regcache *cache = &regions->cache;
	uint64_t now;

	if (!regcache_admits(regions, region) || region->cached_slot || id_exhausted(s))
		return false;

	spin_lock(&s->lock);
	store_relaxed(&s->handle, region->handle);
	/* The label may be another user's, and a hit compares it only with STORAGE_LABELED. */
	s->state |= STORAGE_CACHED | (*region->label ? STORAGE_LABELED : 0);
	storage_make_idle(regions->gmm, s);
	now = s->used_at;
	spin_unlock(&s->lock);

	region->cached_slot = s;
	cache->bytes += footprint(regions, region);
	store_relaxed(&regions->gmm->lru_clock, now);
	add_to_index(cache, region);
	insert_by_age(cache, region, now);
	regcache_shrink(regions, cache->budget);
	return true;
}

/* A cached slot that is in use stays, as an ordinary user. */
void regcache_forget(struct region_table *regions, struct region *region)
{
	struct regcache *cache = &regions->cache;
	struct storage *s = region->cached_slot;
	bool idle;

	if (!s)
		return;
	spin_lock(&s->lock);
	idle = s->state & STORAGE_IDLE;
	s->state &= ~(STORAGE_CACHED | STORAGE_IDLE);
	spin_unlock(&s->lock);

	region->cached_slot = NULL;
	cache->bytes -= footprint(regions, region);
	span_remove(&cache->by_age, &region->age);
	lossy_index_remove(&cache->index, region_hash(region), s->index);
	if (idle)
		region_drop_user(regions, region, s);
}

/* Returns when the cached slot became idle, or 0 if it is in use. */
static uint64_t idle_since(struct storage *s)
{
	return with_lock(&s->lock, s->state & STORAGE_IDLE ? s->used_at : 0);
}

bool regcache_is_idle(struct region *region)
{
	return region->cached_slot && region->users.next == region->users.prev &&
	       idle_since(region->cached_slot);
}

/* Takes a step towards evicting the least recently used. Returns the pinned bytes released. */
static uint64_t evict_step(struct region_table *regions)
{
	struct regcache *cache = &regions->cache;
	struct span *oldest = span_find(cache->by_age, NULL, 0, UINT64_MAX);
	struct region *region = container_of(oldest, struct region, age);
	uint64_t since = idle_since(region->cached_slot), pinned = 0;

	/* It is sorted by an earlier use. Hits can repeat this, but not forever. */
	if (since > oldest->start && oldest->start <= load_relaxed(&regions->gmm->lru_clock)) {
		span_remove(&cache->by_age, oldest);
		insert_by_age(cache, region, since);
		return 0;
	}
	if (regcache_is_idle(region) && (region->range_flags & GMM_RANGE_PINNED))
		pinned = footprint(regions, region);
	regcache_forget(regions, region);
	return pinned;
}

void regcache_shrink(struct region_table *regions, uint64_t bytes)
{
	while (regions->cache.bytes > bytes)
		evict_step(regions);
}

bool regcache_unpin(struct region_table *regions, uint64_t bytes)
{
	uint64_t released = 0;

	while (regions->cache.bytes && released < bytes)
		released += evict_step(regions);
	return released;
}
