// SPDX-License-Identifier: MIT
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "core/limits.h"
#include "storage/id.h"
#include "storage/reaper.h"
#include "storage/region.h"
#include "storage/registration.h"

static uint64_t key_hash(uint64_t start, uint64_t end, uint32_t flags)
{
	return hash_u64(start ^ (end - start + ((uint64_t)flags << 60)) * 0xff51afd7ed558ccd) |
	       1ULL << 63;
}

static uint64_t region_hash(const struct region *region)
{
	return key_hash(region->span.start, region->span.end, region->flags);
}

static bool matches(const struct region *region, const struct region_key *key)
{
	return region->span.start == key->start && region->span.end == key->end &&
	       region->flags == key->flags;
}

static uint64_t page_bytes(const struct regions *regions, uint64_t start, uint64_t end)
{
	return align_up(end, regions->page) - align_down(start, regions->page);
}

static uint64_t footprint(const struct regions *regions, const struct region *region)
{
	return page_bytes(regions, region->span.start, region->span.end);
}

/* A Lamport clock: exact within a thread, and threads catch up at each listing. */
static uint64_t tick(struct regions *regions)
{
	static __thread uint64_t now;

	return now = max_u64(now, load_relaxed(&regions->clock)) + 1;
}

bool region_idle(struct region *region)
{
	bool idle;

	spin_lock(&region->lock);
	idle = list_empty(&region->users);
	spin_unlock(&region->lock);
	return idle;
}

static void file_by_age(struct regions *regions, struct region *region, uint64_t when)
{
	region->age.start = when;
	region->age.end = when + 1;
	span_insert(&regions->by_age, &region->age);
}

/* These two run under both locks. */
static void unlist(struct regions *regions, struct region *region)
{
	if (!region->listed)
		return;
	region->listed = false;
	span_remove(&regions->by_age, &region->age);
	regions->listed_bytes -= footprint(regions, region);
}

static void unindex(struct regions *regions, struct region *region)
{
	if (!region->indexed)
		return;
	region->indexed = false;
	unlist(regions, region);
	span_remove(&regions->by_address, &region->span);
	hints_remove(&regions->hints, region_hash(region), region);
}

/* It has no user and is out of the index, so it cannot gain one. */
static void release(struct regions *regions, struct region *region)
{
	region_unregister(regions, region);
	if (region->handle) {
		regions->by_slot.at[GMM_SLOT_INDEX(region->handle)] = NULL;
		track_release(&regions->gmm->tracker, region->handle);
	}
	if (region->parked)
		id_return(region->parked);
	region->parked = NULL;
	list_del(&region->link);
	list_add(&region->link, &regions->spare);
}

/* Takes a step towards evicting the least recently used. Returns the pinned bytes released. */
static uint64_t evict_step(struct regions *regions)
{
	struct span *oldest = span_find(regions->by_age, NULL, 0, UINT64_MAX);
	struct region *region = container_of(oldest, struct region, age);
	bool evict = false;

	spin_lock(&region->lock);
	if (!list_empty(&region->users)) {
		unlist(regions, region);
	} else if (region->used_at > oldest->start &&
		   span_find(regions->by_age, oldest, 0, region->used_at)) {
		span_remove(&regions->by_age, oldest);
		file_by_age(regions, region, region->used_at);
	} else {
		unindex(regions, region);
		evict = true;
	}
	spin_unlock(&region->lock);

	if (!evict)
		return 0;
	release(regions, region);
	return region->range_flags & GMM_RANGE_PINNED ? footprint(regions, region) : 0;
}

static void evict_down_to(struct regions *regions, uint64_t bytes)
{
	while (regions->listed_bytes > bytes)
		evict_step(regions);
}

int gmm_flush(struct gmm *gmm)
{
	int ret = context_check(gmm);

	if (ret)
		return ret;
	pthread_mutex_lock(&gmm->regions->lock);
	evict_down_to(gmm->regions, 0);
	pthread_mutex_unlock(&gmm->regions->lock);
	return 0;
}

static int condemn(struct regions *regions, struct region *region, enum fate fate)
{
	bool idle;

	region->fate = fate;
	spin_lock(&region->lock);
	unindex(regions, region);
	idle = list_empty(&region->users);
	spin_unlock(&region->lock);

	if (idle)
		release(regions, region);
	else
		region_unregister(regions, region);
	return fate;
}

static int settle(struct regions *regions, struct region *region, bool strict)
{
	struct tracker *tracker = &regions->gmm->tracker;
	uint64_t handle = region->handle;
	int verdict;

	if (region->fate != FATE_ALIVE || track_valid(tracker, handle))
		return region->fate;

	/*
	 * Shared pages may have been zeroed in place, and watched ones replaced.
	 * This comes first, since checks pass again as soon as the slot is valid.
	 */
	if ((region->range_flags & GMM_RANGE_SHARED) || !(region->range_flags & GMM_RANGE_PINNED))
		region->version++;

	verdict = track_revalidate(tracker, &handle);
	if (verdict < 0)
		return verdict;
	if (verdict == GMM_VERDICT_SAME)
		return FATE_ALIVE;
	if (verdict != GMM_VERDICT_UNKNOWN)
		return condemn(regions, region,
			       verdict == GMM_VERDICT_UNMAPPED ? FATE_UNMAPPED : FATE_REPLACED);

	/* The new handle is valid, so a strict region leaves the index before it can be seen. */
	region_unregister(regions, region);
	spin_lock(&region->lock);
	region->handle = handle;
	if (strict)
		unindex(regions, region);
	spin_unlock(&region->lock);
	return strict ? condemn(regions, region, FATE_DISTURBED) : FATE_ALIVE;
}

int region_settle_locked(struct regions *regions, struct region *region)
{
	return settle(regions, region, region->flags & GMM_ADOPT_STRICT);
}

int region_settle(struct regions *regions, struct region *region, uint64_t *handle)
{
	int fate;

	pthread_mutex_lock(&regions->lock);
	fate = region_settle_locked(regions, region);
	*handle = region->handle;
	pthread_mutex_unlock(&regions->lock);
	return fate;
}

/* Under the region's lock. */
static void add_user(struct region *region, struct storage *s)
{
	list_add(&s->link, &region->users);
	s->region = region;
	store_release(&s->handle, region->handle);
}

struct storage *region_attach_cached(struct regions *regions, const struct region_key *key)
{
	struct region *region =
		hints_find(&regions->hints, key_hash(key->start, key->end, key->flags));
	struct storage *s = NULL;

	if (!region)
		return NULL;
	spin_lock(&region->lock);
	if (likely(region->indexed && matches(region, key) && region->parked &&
		   track_valid(&regions->gmm->tracker, region->handle))) {
		s = region->parked;
		region->parked = NULL;
		add_user(region, s);
	}
	spin_unlock(&region->lock);
	return s;
}

/* Under the region's lock. Returns false if the slot must go back to the table. */
static bool remove_user(struct regions *regions, struct region *region, struct storage *s)
{
	list_del(&s->link);
	region->used_at = tick(regions);
	if (region->parked || !region->handle || id_exhausted(s))
		return false;
	region->parked = s;
	return true;
}

static noinline bool detach_unlisted(struct regions *regions, struct region *region,
				     struct storage *s)
{
	bool parked, drop = false;

	pthread_mutex_lock(&regions->lock);
	spin_lock(&region->lock);
	parked = remove_user(regions, region, s);
	if (list_empty(&region->users) && !region->listed) {
		drop = !region->indexed || !region->handle ||
		       footprint(regions, region) > regions->budget;
		if (drop) {
			unindex(regions, region);
		} else {
			region->listed = true;
			regions->listed_bytes += footprint(regions, region);
			file_by_age(regions, region, region->used_at);
			store_relaxed(&regions->clock, region->used_at);
		}
	}
	spin_unlock(&region->lock);

	if (drop)
		release(regions, region);
	evict_down_to(regions, regions->budget);
	pthread_mutex_unlock(&regions->lock);
	return parked;
}

void region_detach(struct regions *regions, struct storage *s)
{
	struct region *region = s->region;
	bool listed, parked = false;

	spin_lock(&region->lock);
	listed = region->listed;
	if (likely(listed))
		parked = remove_user(regions, region, s);
	spin_unlock(&region->lock);

	if (!listed)
		parked = detach_unlisted(regions, region, s);
	if (!parked)
		id_return(s);
}

/* Evicts idle regions to make room under RLIMIT_MEMLOCK. Returns whether that can have helped. */
static bool make_room_to_pin(struct regions *regions, uint64_t bytes)
{
	uint64_t released = 0;
	struct rlimit limit;

	if (getrlimit(RLIMIT_MEMLOCK, &limit) || bytes > limit.rlim_cur)
		return false;
	while (regions->listed_bytes && released < bytes)
		released += evict_step(regions);
	return released;
}

/* With MS_ASYNC, msync() does nothing but look for holes. */
static int check_mapped(uintptr_t start, uint64_t bytes)
{
	if (msync((void *)start, bytes, MS_ASYNC) && errno == ENOMEM)
		return fail(-EFAULT, "part of it is not mapped");
	return 0;
}

static int track(struct regions *regions, const struct region_key *key, const char *label,
		 uint64_t *handle, uint32_t *range_flags)
{
	struct tracker *tracker = &regions->gmm->tracker;
	uint64_t size = key->end - key->start, bytes = page_bytes(regions, key->start, key->end);
	int ret;

	if (!tracker->slots)
		return check_mapped(align_down(key->start, regions->page), bytes);

	ret = track_range(tracker, key->start, size, label, handle, range_flags);
	if (ret == -ENOSPC) {
		evict_down_to(regions, regions->listed_bytes / 2);
		ret = track_range(tracker, key->start, size, label, handle, range_flags);
	} else if (!ret && (*range_flags & GMM_RANGE_OVER_LIMIT) &&
		   make_room_to_pin(regions, bytes)) {
		track_release(tracker, *handle);
		ret = track_range(tracker, key->start, size, label, handle, range_flags);
	}
	if (ret)
		return ret == -ENOSPC ? -ENOMEM : ret;

	ret = vec_reserve(&regions->by_slot, GMM_SLOT_INDEX(*handle) + 1);
	if (!ret)
		ret = reaper_start(regions);
	if (ret)
		track_release(tracker, *handle);
	return ret;
}

static struct region *spare_region(struct regions *regions)
{
	struct region *region = list_pop(&regions->spare, struct region, link);

	if (region)
		return region;
	region = aligned_alloc(_Alignof(struct region), sizeof(*region));
	if (!region)
		return NULL;
	memset(region, 0, sizeof(*region));
	list_init(&region->users);
	list_init(&region->registrations);
	return region;
}

static void index_region(struct regions *regions, struct region *region,
			 const struct region_key *key, uint64_t handle)
{
	struct span *other;

	region->overlapped = false;
	span_for_each(other, regions->by_address, key->start, key->end)
		region->overlapped = to_region(other)->overlapped = true;

	spin_lock(&region->lock);
	region->span.start = key->start;
	region->span.end = key->end;
	region->flags = key->flags;
	region->handle = handle;
	region->indexed = true;
	span_insert(&regions->by_address, &region->span);
	spin_unlock(&region->lock);

	if (handle)
		regions->by_slot.at[GMM_SLOT_INDEX(handle)] = region;
	list_add(&region->link, &regions->all);
}

/* Makes an idle region that is not listed, so the caller must give it a user at once. */
static int create(struct regions *regions, const struct region_key *key, const char *label,
		  struct region **out)
{
	struct region *region = spare_region(regions);
	uint32_t range_flags = 0;
	uint64_t handle = 0;
	int ret;

	if (!region)
		return no_memory();
	ret = track(regions, key, label, &handle, &range_flags);
	if (ret) {
		list_add(&region->link, &regions->spare);
		return ret;
	}
	region->range_flags = range_flags;
	region->fate = FATE_ALIVE;
	region->registered = false;
	index_region(regions, region, key, handle);

	/* Events so far, the prefault's among them, concern no user: not even a strict one. */
	region_prefault(regions, region);
	ret = settle(regions, region, false);
	if (ret < 0)
		condemn(regions, region, FATE_REPLACED);
	if (ret > 0)
		return fail(-EFAULT, "its mapping changed during the call");
	*out = region;
	return ret;
}

static int find_or_create(struct regions *regions, const struct region_key *key, const char *label,
			  struct region **out)
{
	struct span *span;

	span_for_each(span, regions->by_address, key->start, key->start + 1) {
		int fate;

		if (!matches(to_region(span), key))
			continue;
		*out = to_region(span);
		fate = region_settle_locked(regions, *out);
		if (fate <= FATE_ALIVE)
			return fate;
		break;
	}
	return create(regions, key, label, out);
}

int region_attach(struct regions *regions, const struct region_key *key, const char *label,
		  struct storage **out)
{
	struct region *region;
	int ret = id_take(out);

	if (ret)
		return ret;

	pthread_mutex_lock(&regions->lock);
	ret = find_or_create(regions, key, label, &region);
	if (!ret) {
		spin_lock(&region->lock);
		add_user(region, *out);
		spin_unlock(&region->lock);
		if (region->handle)
			hints_add(&regions->hints, region_hash(region), region);
		region_register(regions, region, true);
	}
	pthread_mutex_unlock(&regions->lock);

	if (ret)
		id_return(*out);
	return ret;
}

void region_written(struct regions *regions, struct region *region)
{
	struct span *other;

	region->version++;
	if (!region->overlapped)
		return;
	pthread_mutex_lock(&regions->lock);
	span_for_each(other, regions->by_address, region->span.start, region->span.end)
		if (other != &region->span)
			to_region(other)->version++;
	pthread_mutex_unlock(&regions->lock);
}

enum gmm_guarantee region_guarantee(const struct regions *regions, const struct region *region)
{
	if (!regions->gmm->tracker.slots)
		return GMM_TRUSTED;
	return region->range_flags & GMM_RANGE_PINNED ? GMM_PINNED : GMM_WATCHED;
}

static gmm_id live_user(struct region *region)
{
	struct storage *s;
	gmm_id id = 0;

	spin_lock(&region->lock);
	list_for_each_entry(s, &region->users, link) {
		id = load_acquire(&s->live);
		if (id)
			break;
	}
	spin_unlock(&region->lock);
	return id;
}

gmm_id regions_find(struct regions *regions, const void *addr)
{
	struct span *span;
	gmm_id id = 0;

	pthread_mutex_lock(&regions->lock);
	span_for_each(span, regions->by_address, (uintptr_t)addr, (uintptr_t)addr + 1) {
		if (region_settle_locked(regions, to_region(span)) == FATE_ALIVE)
			id = live_user(to_region(span));
		if (id)
			break;
	}
	pthread_mutex_unlock(&regions->lock);
	return id;
}

int regions_create(struct gmm *gmm, uint64_t budget, struct regions **out)
{
	struct regions *regions = aligned_alloc(_Alignof(struct regions), sizeof(*regions));

	if (!regions)
		return no_memory();
	*regions = (struct regions){ .gmm = gmm, .budget = budget, .page = page_size() };
	pthread_mutex_init(&regions->lock, NULL);
	list_init(&regions->all);
	list_init(&regions->spare);
	*out = regions;
	return 0;
}

/* The users' slots have gone back already. */
void regions_destroy(struct regions *regions)
{
	struct region *region;

	if (!regions)
		return;
	while (!list_empty(&regions->all))
		release(regions, list_first(&regions->all, struct region, link));
	while ((region = list_pop(&regions->spare, struct region, link)))
		free(region);
	hints_release(&regions->hints);
	free(regions->by_slot.at);
	free(regions);
}
