// SPDX-License-Identifier: MIT
/*
 * The slow path of gmm_rcache_get(). Callbacks run without the lock, so after anything that calls
 * one, a request starts again from the look-up.
 */
#include "rcache/rcache.h"

/* The most that the index holds, in 32 MiB. Further pages take turns in it. */
#define MAX_HINTS (4 << 20)

#define AGAIN 1

struct rcache_request {
	struct gmm_registration want;
	struct gmm_registration range; /* to be registered */
	struct list dead;
	bool alone; /* a merged range has been refused */
};

static uint64_t start_of(const struct gmm_registration *range)
{
	return (uintptr_t)range->addr;
}

static uint64_t end_of(const struct gmm_registration *range)
{
	return start_of(range) + range->bytes;
}

static bool is_exclusive(const struct gmm_rcache *cache)
{
	return cache->opts.flags & GMM_RCACHE_EXCLUSIVE;
}

/* Only the hint for an entry's first page is removed with it. */
static void add_hint(struct gmm_rcache *cache, uint64_t addr, const struct rcache_node *node)
{
	const uint64_t hash = rcache_hash(cache, addr);
	const uint64_t pages = cache->info.bytes / cache->page + cache->info.count;

	if (cache->index.count <= min_u64(2 * pages, MAX_HINTS))
		lossy_index_grow(&cache->index);
	else
		lossy_index_clear_if_crowded(&cache->index);
	lossy_index_remove(&cache->index, hash, node->number);
	lossy_index_add(&cache->index, hash, node->number);
}

static struct rcache_node *hold_cached(struct gmm_rcache *cache, struct rcache_request *r)
{
	const uint64_t start = start_of(&r->want);
	struct span *pages;

	span_for_each(pages, cache->tree, start, start + 1) {
		struct rcache_node *node = rcache_node_of(pages);

		if (rcache_is_cached(node) && rcache_serves(&node->entry->public, &r->want) &&
		    rcache_revalidate(cache, node, &r->dead)) {
			node->entry->state++;
			node->entry->state |= RCACHE_REFERENCED;
			add_hint(cache, start, node);
			return node;
		}
	}
	return NULL;
}

/* Buffers that only share a page at their ends stay apart, or a heap would become one range. */
static bool should_merge(const struct gmm_rcache *cache, const struct gmm_registration *want,
			 const struct rcache_node *other)
{
	const uint64_t start = start_of(want), end = end_of(want), page = cache->page;

	if (other->entry->public.access != want->access)
		return false;
	return is_exclusive(cache) ||
	       (other->pages.start < align_down(end, page) &&
		other->pages.end > align_up(start, page)) ||
	       (other->pages.start >= align_down(start, page) &&
		other->pages.end <= align_up(end, page));
}

/* Extends @range over @other, unless it would become too large. */
static bool extend(const struct gmm_rcache *cache, struct gmm_registration *range,
		   const struct gmm_registration *other)
{
	const uint64_t start = min_u64(start_of(range), start_of(other));
	const uint64_t bytes = max_u64(end_of(range), end_of(other)) - start;

	if (bytes > min_u64(cache->opts.max_merged, cache->opts.max_bytes))
		return false;
	range->addr = (void *)(uintptr_t)start;
	range->bytes = bytes;
	return true;
}

static void reset_range(const struct gmm_rcache *cache, struct rcache_request *r)
{
	r->range = r->want;
	if (is_exclusive(cache))
		return;
	r->range.addr = (void *)(uintptr_t)align_down(start_of(&r->want), cache->page);
	r->range.bytes = align_up(end_of(&r->want), cache->page) - start_of(&r->range);
}

/* Drops the entries that the request's range takes over, or that are in its way. */
static void merge_overlaps(struct gmm_rcache *cache, struct rcache_request *r)
{
	struct span *pages;

	span_for_each(pages, cache->tree, start_of(&r->want), end_of(&r->want)) {
		struct rcache_node *other = rcache_node_of(pages);

		if (!rcache_is_cached(other) || !rcache_revalidate(cache, other, &r->dead) ||
		    (is_exclusive(cache) && (other->entry->state & RCACHE_HOLDS)))
			continue;
		if (!r->alone && should_merge(cache, &r->want, other) &&
		    extend(cache, &r->range, &other->entry->public))
			rcache_drop(cache, other, &cache->info.merges, &r->dead);
		else if (is_exclusive(cache))
			rcache_drop(cache, other, &cache->info.evictions, &r->dead);
	}
}

static bool is_merged(const struct gmm_rcache *cache, const struct rcache_request *r)
{
	struct rcache_request plain = { r->want };

	reset_range(cache, &plain);
	return r->range.bytes != plain.range.bytes;
}

static int retry_alone(struct gmm_rcache *cache, struct rcache_request *r)
{
	r->alone = true;
	reset_range(cache, r);
	return AGAIN;
}

/* In an exclusive cache, an entry that is not held is in a callback, or about to be merged. */
static int check_conflicts(struct gmm_rcache *cache, struct rcache_request *r)
{
	struct span *pages = span_find(cache->tree, NULL, start_of(&r->range), end_of(&r->range));
	const struct rcache_entry *other = pages ? rcache_node_of(pages)->entry : NULL;
	uint64_t state;

	if (!other || !is_exclusive(cache))
		return 0;
	if (is_merged(cache, r))
		return retry_alone(cache, r);
	state = other->state;
	if (!(state & RCACHE_HOLDS) && ((state & RCACHE_CACHED) || rcache_wait(cache)))
		return AGAIN;
	return fail(-EBUSY,
		    "a registration of %zu bytes at %p shares a page with it, and is in use",
		    other->public.bytes, other->public.addr);
}

static bool is_over_budget(const struct gmm_rcache *cache, uint64_t count, uint64_t bytes)
{
	return cache->info.count + count > cache->opts.max_count ||
	       cache->info.bytes + bytes > cache->opts.max_bytes;
}

/* Returns whether some registration has gone, or is in the request's list to go. */
static bool make_room(struct gmm_rcache *cache, struct rcache_request *r)
{
	return rcache_evict_one(cache, &r->dead) || (cache->dying && rcache_wait(cache));
}

/* Only a hole is an error. After any other failure the registration is just not cached. */
static int track(struct gmm_rcache *cache, struct rcache_node *node)
{
	uint32_t range_flags;
	uint64_t handle;
	int ret;

	if (!cache->tracker.slots)
		return 0;
	pthread_mutex_unlock(&cache->lock);
	ret = track_add(&cache->tracker, cache->info.pins ? 0 : GMM_TRACK_WATCH, node->pages.start,
			node->pages.end - node->pages.start, cache->label, &handle, &range_flags);
	pthread_mutex_lock(&cache->lock);
	if (ret)
		return ret == -EFAULT ? ret : 0;
	if (vec_reserve(&cache->by_slot, GMM_SLOT_INDEX(handle) + 1)) {
		track_release(&cache->tracker, handle);
		return 0;
	}
	cache->by_slot.at[GMM_SLOT_INDEX(handle)] = node;
	node->handle = handle;
	return 0;
}

/*
 * The reaper passes over an entry that is not cached yet, so events until now are judged here. They
 * include the page faults of the registration itself, after which a watched range is not cached.
 */
static void publish(struct gmm_rcache *cache, struct rcache_request *r, struct rcache_node *node)
{
	const bool keep = node->handle && !is_over_budget(cache, 0, 0) &&
			  (track_valid(&cache->tracker, node->handle) ||
			   track_revalidate(&cache->tracker, &node->handle) == GMM_VERDICT_SAME);

	node->entry->handle = node->handle;
	store_release(&node->entry->state, keep ? RCACHE_CACHED | 1 : 1);
	if (keep) {
		list_add_tail(&node->link, &cache->by_age);
		add_hint(cache, start_of(&r->want), node);
	}
	cache->info.misses++;
	pthread_cond_broadcast(&cache->settled);
}

static int create(struct gmm_rcache *cache, struct rcache_request *r, struct rcache_node **out)
{
	struct rcache_node *node = rcache_add(cache, &r->range);
	int ret = node ? track(cache, node) : no_memory();

	if (!node)
		return ret;
	if (!ret)
		ret = rcache_register(cache, &node->entry->public);
	if (!ret) {
		publish(cache, r, node);
		*out = node;
		return 0;
	}
	rcache_remove(cache, node);
	if (is_merged(cache, r))
		return retry_alone(cache, r);
	return (ret == -ENOMEM || ret == -ENOSPC) && make_room(cache, r) ? AGAIN : ret;
}

static int try_get(struct gmm_rcache *cache, struct rcache_request *r, struct rcache_node **out)
{
	int ret;

	*out = hold_cached(cache, r);
	if (*out)
		return 0;
	merge_overlaps(cache, r);
	if (!list_empty(&r->dead))
		return AGAIN;
	ret = check_conflicts(cache, r);
	if (ret)
		return ret;
	if (r->range.bytes <= cache->opts.max_bytes && is_over_budget(cache, 1, r->range.bytes) &&
	    make_room(cache, r))
		return AGAIN;
	return create(cache, r, out);
}

int rcache_get_slow(struct gmm_rcache *cache, const struct gmm_registration *want,
		    struct rcache_entry **out)
{
	struct rcache_request r = { *want };
	struct rcache_node *node = NULL;
	int ret;

	list_init(&r.dead);
	reset_range(cache, &r);
	pthread_mutex_lock(&cache->lock);
	do {
		ret = try_get(cache, &r, &node);
		rcache_release(cache, &r.dead);
	} while (ret == AGAIN);
	pthread_mutex_unlock(&cache->lock);
	if (!node)
		return fail_in(ret, "cannot register %zu bytes at %p", want->bytes, want->addr);
	*out = node->entry;
	return 0;
}
