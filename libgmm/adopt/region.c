// SPDX-License-Identifier: MIT
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "adopt/region.h"
#include "core/limits.h"
#include "storage/id.h"

static struct region *to_region(struct span *span)
{
	return container_of(span, struct region, span);
}

static void release(struct region_table *regions, struct region *region)
{
	if (region->stale == STALE_NONE)
		span_remove(&regions->by_address, &region->span);
	region_unregister(regions, region);
	if (region->handle) {
		regions->by_slot.at[GMM_SLOT_INDEX(region->handle)] = NULL;
		track_release(&regions->gmm->tracker, region->handle);
	}
	free(region);
}

void region_drop_user(struct region_table *regions, struct region *region, struct storage *s)
{
	list_del(&s->link);
	id_free_slot(s);
	if (list_empty(&region->users)) {
		list_del(&region->link);
		release(regions, region);
	}
}

static int invalidate(struct region_table *regions, struct region *region, enum stale_reason reason)
{
	region->stale = reason;
	span_remove(&regions->by_address, &region->span);
	region_unregister(regions, region);
	regcache_forget(regions, region);
	return reason;
}

static bool is_driver_checked(const struct region *region)
{
	return (region->flags & (ADOPT_ON_DEVICE | GMM_ADOPT_TRUSTED)) == ADOPT_ON_DEVICE;
}

/* Returns the value for storage.handle in its users. */
static uint64_t user_handle(const struct region *region)
{
	return is_driver_checked(region) ? TRACK_SLOW_PATH : region->handle;
}

static int check_identity(struct region_table *regions, struct region *region)
{
	struct device *device = regions->gmm->device;
	uint64_t identity;
	int ret = device->memory->identify(device, (void *)(uintptr_t)region->span.start,
					   region->span.end - region->span.start, &identity);

	if (ret == -EIO || ret == -ENOMEM)
		return ret;
	return ret || identity != region->identity ? invalidate(regions, region, STALE_RELEASED) :
						     STALE_NONE;
}

static int revalidate(struct region_table *regions, struct region *region, bool strict)
{
	struct tracker *tracker = &regions->gmm->tracker;
	int verdict;

	if (region->stale == STALE_NONE && is_driver_checked(region))
		return check_identity(regions, region);
	if (region->stale != STALE_NONE || track_valid(tracker, region->handle))
		return region->stale;

	/*
	 * Shared pages may have been zeroed in place, and watched ones replaced.
	 * This comes first, since checks pass again as soon as the slot is valid.
	 */
	if ((region->range_flags & GMM_RANGE_SHARED) || !(region->range_flags & GMM_RANGE_PINNED))
		region->version++;

	verdict = track_revalidate(tracker, &region->handle);
	switch (verdict) {
	case GMM_VERDICT_SAME:
		return STALE_NONE;
	case GMM_VERDICT_UNKNOWN:
		/* The users have the old handle, so each finds out at its next check. */
		if (strict)
			return invalidate(regions, region, STALE_DISTURBED);
		region_unregister(regions, region);
		return STALE_NONE;
	case GMM_VERDICT_UNMAPPED:
		return invalidate(regions, region, STALE_UNMAPPED);
	default:
		return verdict < 0 ? verdict : invalidate(regions, region, STALE_REPLACED);
	}
}

int region_revalidate_locked(struct region_table *regions, struct region *region)
{
	return revalidate(regions, region, region->flags & GMM_ADOPT_STRICT);
}

/* Evicts idle regions to make room under RLIMIT_MEMLOCK. Returns whether that can have helped. */
static bool make_room_to_pin(struct region_table *regions, uint64_t bytes)
{
	struct rlimit limit;

	return !getrlimit(RLIMIT_MEMLOCK, &limit) && bytes <= limit.rlim_cur &&
	       regcache_unpin(regions, bytes);
}

static int track(struct region_table *regions, const struct adopt_key *key, const char *label,
		 uint64_t *handle, uint32_t *range_flags)
{
	struct tracker *tracker = &regions->gmm->tracker;
	uint64_t size = key->end - key->start, bytes = page_bytes(regions, key->start, key->end);
	int ret;

	if ((key->flags & ADOPT_ON_DEVICE) || !tracker->slots)
		return 0;

	ret = track_range(tracker, key->start, size, label, handle, range_flags);
	if (ret == -ENOSPC) {
		regcache_shrink(regions, regions->cache.bytes / 2);
		ret = track_range(tracker, key->start, size, label, handle, range_flags);
	} else if (!ret && (*range_flags & GMM_RANGE_OVER_LIMIT) &&
		   make_room_to_pin(regions, bytes)) {
		track_release(tracker, *handle);
		ret = track_range(tracker, key->start, size, label, handle, range_flags);
	}
	if (ret)
		return ret == -ENOSPC ? -ENOMEM : ret;

	ret = vec_reserve(&regions->by_slot, GMM_SLOT_INDEX(*handle) + 1) ?:
		      region_start_reaper(regions);
	if (ret)
		track_release(tracker, *handle);
	return ret;
}

static void set_label(struct region *region, const char *label)
{
	snprintf(region->label, sizeof(region->label), "%s", label ? label : "");
}

static void relabel(struct region_table *regions, struct region *region, const char *label)
{
	if (!region->handle || region_has_label(region, label))
		return;
	track_relabel(&regions->gmm->tracker, region->handle, label);
	set_label(region, label);
}

/* If @s is no longer the cached slot, a later adoption may have set another label. */
void region_relabel(struct region_table *regions, struct storage *s)
{
	pthread_mutex_lock(&regions->lock);
	if (s->region->cached_slot == s)
		relabel(regions, s->region, s->labels.label);
	pthread_mutex_unlock(&regions->lock);
}

static void add_user(struct region *region, struct storage *s)
{
	list_add(&s->link, &region->users);
	s->region = region;
}

static int create(struct region_table *regions, const struct adopt_key *key, const char *label,
		  struct storage *s)
{
	struct region *region = calloc(1, sizeof(*region));
	struct span *other;
	int ret = region ? track(regions, key, label, &region->handle, &region->range_flags) :
			   no_memory();

	if (ret) {
		free(region);
		return ret;
	}
	region->span = (struct span){ key->start, key->end };
	region->flags = key->flags;
	region->identity = key->identity;
	set_label(region, label);
	region->registered = key->flags & ADOPT_ON_DEVICE;
	list_init(&region->users);
	list_init(&region->registrations);

	span_for_each(other, regions->by_address, key->start, key->end)
		region->overlapped = to_region(other)->overlapped = true;
	span_insert(&regions->by_address, &region->span);
	if (region->handle)
		regions->by_slot.at[GMM_SLOT_INDEX(region->handle)] = region;

	/* Earlier events, including those caused here, affect no user, not even a strict one. */
	region_prefault(regions, region);
	region_register(regions, region, true);
	ret = revalidate(regions, region, false);
	if (ret < 0) {
		release(regions, region);
		return ret;
	}
	/* If it is stale already, so is the id: as if the change had come a moment later. */
	list_add(&region->link, &regions->all);
	add_user(region, s);
	return 0;
}

/*
 * An untracked region's memory may have been replaced since it was registered. Its users have
 * promised that it is not, but a new adopter of the address has not.
 */
static bool takes_new_users(const struct region *region)
{
	return region->handle || list_empty(&region->registrations);
}

/* Finds a region with exactly this key, preferring one that takes new users. */
static struct region *find_exact(struct region_table *regions, const struct adopt_key *key)
{
	struct region *found = NULL;
	struct span *span;

	span_for_each(span, regions->by_address, key->start, key->start + 1) {
		if (span->start != key->start || span->end != key->end ||
		    to_region(span)->flags != key->flags)
			continue;
		found = to_region(span);
		if (takes_new_users(found))
			break;
	}
	return found;
}

/* With MS_ASYNC, msync() does nothing but look for holes. */
static int check_mapped(const struct region_table *regions, const struct adopt_key *key)
{
	void *start = (void *)(uintptr_t)align_down(key->start, regions->page);

	if (msync(start, page_bytes(regions, key->start, key->end), MS_ASYNC) && errno == ENOMEM)
		return fail(-EFAULT, "part of it is not mapped");
	return 0;
}

static int attach(struct region_table *regions, const struct adopt_key *key, const char *label,
		  struct storage **out)
{
	struct region *region = find_exact(regions, key);
	int reason = region ? region_revalidate_locked(regions, region) : STALE_UNMAPPED;
	bool on_host = !(key->flags & ADOPT_ON_DEVICE);
	bool joins = reason == STALE_NONE && takes_new_users(region);
	int ret;

	if (reason < 0)
		return reason;
	if (on_host)
		counter_add(regions->gmm->counters,
			    reason == STALE_NONE ? GMM_COUNTER_REGISTRATION_HITS :
						   GMM_COUNTER_REGISTRATION_MISSES,
			    1);
	/* First, since our own allocations could fill a hole and be mistaken for the caller's. */
	ret = on_host && !joins ? check_mapped(regions, key) : 0;
	if (!ret)
		ret = id_alloc_slot(out);
	if (ret)
		return ret;
	if (!joins) {
		ret = create(regions, key, label, *out);
		if (ret)
			id_free_slot(*out);
		return ret;
	}

	/*
	 * The cached slot is busy, or its index entry or handle is old. The new user replaces it.
	 */
	add_user(region, *out);
	regcache_forget(regions, region);
	relabel(regions, region, label);
	return 0;
}

int region_attach(struct region_table *regions, const struct adopt_key *key, const char *label,
		  struct storage **out)
{
	int ret;

	pthread_mutex_lock(&regions->lock);
	ret = attach(regions, key, label, out);
	if (!ret) {
		store_release(&(*out)->handle, user_handle((*out)->region));
		region_register(regions, (*out)->region, true);
	}
	pthread_mutex_unlock(&regions->lock);
	/* It is in its tree already, so of two concurrent attaches, one sees the other. */
	if (!ret)
		region_mark_shared(regions, (*out)->region);
	return ret;
}

static gmm_id live_user(struct region *region)
{
	struct storage *s;

	list_for_each_entry(s, &region->users, link) {
		gmm_id id = load_acquire(&s->live);

		if (id)
			return id;
	}
	return 0;
}

gmm_id region_find_id(struct region_table *regions, const void *addr)
{
	struct span *span = NULL;
	gmm_id id = 0;

	pthread_mutex_lock(&regions->lock);
	while (!id && (span = span_find(regions->by_address, span, (uintptr_t)addr,
					(uintptr_t)addr + 1))) {
		if (region_revalidate_locked(regions, to_region(span)) > STALE_NONE)
			span = NULL; /* it has left the tree, and may be gone: start over */
		else
			id = live_user(to_region(span));
	}
	pthread_mutex_unlock(&regions->lock);
	return id;
}

int region_table_create(struct gmm *gmm, uint64_t budget, struct region_table **out)
{
	struct region_table *regions =
		aligned_alloc(_Alignof(struct region_table), sizeof(*regions));

	if (!regions)
		return no_memory();
	*regions = (struct region_table){ .gmm = gmm, .page = page_size(), .cache.budget = budget };
	pthread_mutex_init(&regions->lock, NULL);
	list_init(&regions->all);
	*out = regions;
	return 0;
}

/* The users' slots have been freed already. */
void region_table_destroy(struct region_table *regions)
{
	struct region *region;

	if (!regions)
		return;
	while ((region = list_pop(&regions->all, struct region, link)))
		release(regions, region);
	lossy_index_destroy(&regions->cache.index);
	free(regions->by_slot.at);
	free(regions);
}

static void backing_release(struct storage *s)
{
	struct region_table *regions = regions_of(s);
	struct region *region = s->region;

	pthread_mutex_lock(&regions->lock);
	if (region->cached_slot == s)
		regcache_forget(regions, region);
	if (!regcache_keep(regions, region, s))
		region_drop_user(regions, region, s);
	pthread_mutex_unlock(&regions->lock);
}

static int backing_revalidate(struct storage *s, uint64_t *handle)
{
	struct region_table *regions = regions_of(s);
	int reason;

	pthread_mutex_lock(&regions->lock);
	reason = region_revalidate_locked(regions, s->region);
	*handle = user_handle(s->region);
	pthread_mutex_unlock(&regions->lock);
	return reason;
}

/* The lock hides a version that revalidate() has incremented for a change still in progress. */
static uint64_t backing_version(struct storage *s)
{
	return with_lock(&regions_of(s)->lock, s->region->version);
}

static enum memory_kind backing_memory(struct storage *s)
{
	return s->place == GMM_DEVICE ? MEMORY_DEVICE : MEMORY_PAGEABLE;
}

static bool backing_is_shared(struct storage *s)
{
	return s->region->shared;
}

static enum gmm_guarantee backing_guarantee(struct storage *s)
{
	if (is_driver_checked(s->region))
		return GMM_CHECKED;
	if (!s->region->handle)
		return GMM_TRUSTED;
	return s->region->range_flags & GMM_RANGE_PINNED ? GMM_PINNED : GMM_WATCHED;
}

const struct backing_ops region_backing_ops = {
	.release = backing_release,
	.revalidate = backing_revalidate,
	.version = backing_version,
	.written = region_written,
	.memory = backing_memory,
	.is_shared = backing_is_shared,
	.guarantee = backing_guarantee,
};
