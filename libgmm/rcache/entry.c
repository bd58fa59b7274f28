// SPDX-License-Identifier: MIT
/* The life of an entry, and the only calls of the callbacks. */
#include "core/table_alloc.h"
#include "rcache/rcache.h"

static __thread unsigned int callback_depth;

static struct rcache_node *new_node(struct gmm_rcache *cache)
{
	const uint32_t number = cache->last_number + 1;
	const unsigned int log = 31 - __builtin_clz(number);
	struct rcache_node *node;

	if (log == RCACHE_CHUNKS)
		return NULL;
	if (!cache->chunks[log])
		store_release(&cache->chunks[log],
			      table_alloc_zeroed(sizeof(struct rcache_entry) << log,
						 &cache->allocations[log]));
	node = cache->chunks[log] ? calloc(1, sizeof(*node)) : NULL;
	if (!node)
		return NULL;
	list_init(&node->link);
	node->number = cache->last_number = number;
	node->entry = rcache_entry_at(cache, number);
	node->entry->node = node;
	return node;
}

struct rcache_node *rcache_add(struct gmm_rcache *cache, const struct gmm_registration *range)
{
	struct rcache_node *node =
		list_pop(&cache->unused, struct rcache_node, link) ?: new_node(cache);
	const uint64_t start = (uintptr_t)range->addr;

	if (!node)
		return NULL;
	__atomic_store_n(&node->entry->public.addr, range->addr, __ATOMIC_RELAXED);
	__atomic_store_n(&node->entry->public.bytes, range->bytes, __ATOMIC_RELAXED);
	node->entry->public.cookie = NULL;
	node->entry->public.access = range->access;
	node->handle = 0;
	node->pages = (struct span){ align_down(start, cache->page),
				     align_up(start + range->bytes, cache->page) };
	span_insert(&cache->tree, &node->pages);
	cache->info.count++;
	cache->info.bytes += range->bytes;
	return node;
}

void rcache_remove(struct gmm_rcache *cache, struct rcache_node *node)
{
	if (node->handle) {
		cache->by_slot.at[GMM_SLOT_INDEX(node->handle)] = NULL;
		track_release(&cache->tracker, node->handle);
	}
	lossy_index_remove(&cache->index, rcache_hash(cache, node->pages.start), node->number);
	span_remove(&cache->tree, &node->pages);
	cache->info.count--;
	cache->info.bytes -= node->entry->public.bytes;
	list_add(&node->link, &cache->unused);
	pthread_cond_broadcast(&cache->settled);
}

bool rcache_drop(struct gmm_rcache *cache, struct rcache_node *node, uint64_t *counter,
		 struct list *dead)
{
	const bool idle = !(atomic_fetch_and(&node->entry->state, RCACHE_HOLDS) & RCACHE_HOLDS);

	++*counter;
	list_del(&node->link);
	if (idle) {
		list_add_tail(&node->link, dead);
		cache->dying++;
	}
	return idle;
}

bool rcache_revalidate(struct gmm_rcache *cache, struct rcache_node *node, struct list *dead)
{
	if (track_valid(&cache->tracker, node->handle) ||
	    track_revalidate(&cache->tracker, &node->handle) == GMM_VERDICT_SAME)
		return true;
	rcache_drop(cache, node, &cache->info.invalidations, dead);
	return false;
}

/* The clock algorithm: a hit only sets a bit, which spares its entry once. */
bool rcache_evict_one(struct gmm_rcache *cache, struct list *dead)
{
	const uint64_t count = cache->info.count;

	for (uint64_t step = 0; step < 2 * count && !list_empty(&cache->by_age); step++) {
		struct rcache_node *node = list_first(&cache->by_age, struct rcache_node, link);
		const uint64_t state = atomic_fetch_and(&node->entry->state, ~RCACHE_REFERENCED);

		if ((state & RCACHE_HOLDS) || ((state & RCACHE_REFERENCED) && step < count))
			list_add_tail(list_shift(&cache->by_age), &cache->by_age);
		else if (rcache_drop(cache, node, &cache->info.evictions, dead))
			return true;
	}
	return false;
}

void rcache_release(struct gmm_rcache *cache, struct list *dead)
{
	struct rcache_node *node;

	while ((node = list_pop(dead, struct rcache_node, link))) {
		pthread_mutex_unlock(&cache->lock);
		callback_depth++;
		cache->opts.dereg(cache->opts.arg, &node->entry->public);
		callback_depth--;
		pthread_mutex_lock(&cache->lock);
		cache->dying--;
		rcache_remove(cache, node);
	}
}

int rcache_register(struct gmm_rcache *cache, struct gmm_registration *registration)
{
	struct gmm_registration theirs = *registration;
	int ret;

	pthread_mutex_unlock(&cache->lock);
	callback_depth++;
	ret = cache->opts.reg(cache->opts.arg, &theirs);
	callback_depth--;
	pthread_mutex_lock(&cache->lock);
	registration->cookie = theirs.cookie;
	if (!ret)
		return 0;
	/* liburing and parts of libibverbs disagree on the sign. */
	errno = abs(ret);
	return fail(-abs(ret), "the register callback failed: %m");
}

bool rcache_wait(struct gmm_rcache *cache)
{
	return !callback_depth && !pthread_cond_wait(&cache->settled, &cache->lock);
}
