// SPDX-License-Identifier: MIT
/* The public calls of a registration cache, and its lock-free hit. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "core/limits.h"
#include "core/opts.h"
#include "rcache/rcache.h"

/* io_uring's limit for one buffer. */
#define DEFAULT_MAX_MERGED (1024 * MIB)

unsigned int rcache_forks;
static int atfork_error;

static void count_fork(void)
{
	rcache_forks++;
}

static void register_fork_handler(void)
{
	atfork_error = pthread_atfork(NULL, NULL, count_fork);
}

static int read_opts(struct gmm_rcache_opts *opts, const struct gmm_rcache_opts *theirs)
{
	int ret = opts_read(opts, theirs);

	if (!ret)
		ret = check_flags(opts->flags, GMM_RCACHE_EXCLUSIVE | GMM_RCACHE_REQUIRE_MODULE);
	if (!ret)
		ret = check_flags(opts->reserved, 0);
	if (ret)
		return ret;
	if (!opts->reg || !opts->dereg)
		return fail(-EINVAL, "a registration cache needs both callbacks, reg and dereg");
	opts->max_bytes = opts->max_bytes ?: limits_memory() / 8;
	opts->max_count = opts->max_count ?: UINT64_MAX;
	opts->max_merged = opts->max_merged ?: DEFAULT_MAX_MERGED;
	return 0;
}

static int open_module(struct gmm_rcache *cache)
{
	int ret = track_open(&cache->tracker);

	if (ret)
		return cache->opts.flags & GMM_RCACHE_REQUIRE_MODULE ? ret : 0;
	cache->info.module_abi = cache->tracker.info.abi;
	/* The module's pin is charged to the same limit as io_uring's, which it could cause to fail. */
	cache->info.pins = track_pin_limit() == UINT64_MAX;
	return rcache_start_reaper(cache);
}

int gmm_rcache_create(const struct gmm_rcache_opts *theirs, struct gmm_rcache **out)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	struct gmm_rcache_opts opts = {};
	struct gmm_rcache *cache;
	int ret = out ? read_opts(&opts, theirs) : fail_null();

	if (ret)
		return ret;
	pthread_once(&once, register_fork_handler);
	cache = atfork_error ? NULL : aligned_alloc(_Alignof(struct gmm_rcache), sizeof(*cache));
	if (!cache)
		return no_memory();
	*cache = (struct gmm_rcache){ .opts = opts,
				      .forks = rcache_forks,
				      .page = page_size(),
				      .lock = PTHREAD_MUTEX_INITIALIZER,
				      .settled = PTHREAD_COND_INITIALIZER,
				      .stop_fd = -1 };
	snprintf(cache->label, sizeof(cache->label), "%s", opts.label ?: "rcache");
	list_init(&cache->by_age);
	list_init(&cache->unused);

	ret = open_module(cache);
	if (ret)
		gmm_rcache_destroy(cache);
	else
		*out = cache;
	return ret;
}

/* Deregisters an entry that the caller owns. Caller holds the lock. */
static void release_one(struct gmm_rcache *cache, struct rcache_node *node)
{
	struct list dead;

	list_init(&dead);
	list_del(&node->link);
	list_add(&node->link, &dead);
	cache->dying++;
	rcache_release(cache, &dead);
}

void gmm_rcache_destroy(struct gmm_rcache *cache)
{
	struct rcache_node *node;

	if (!cache || cache->forks != rcache_forks)
		return;
	rcache_stop_reaper(cache);
	pthread_mutex_lock(&cache->lock);
	while (cache->tree) {
		node = rcache_node_of(cache->tree);
		node->entry->state = 0;
		release_one(cache, node);
	}
	pthread_mutex_unlock(&cache->lock);

	while ((node = list_pop(&cache->unused, struct rcache_node, link)))
		free(node);
	for (size_t i = 0; i < RCACHE_CHUNKS; i++)
		free(cache->allocations[i]);
	lossy_index_destroy(&cache->index);
	track_close(&cache->tracker);
	free(cache->by_slot.at);
	free(cache);
}

static noinline void release_uncached(struct gmm_rcache *cache, struct rcache_entry *entry)
{
	pthread_mutex_lock(&cache->lock);
	release_one(cache, entry->node);
	pthread_mutex_unlock(&cache->lock);
}

static inline void unhold(struct gmm_rcache *cache, struct rcache_entry *entry)
{
	if (unlikely(atomic_fetch_sub_explicit(&entry->state, 1, memory_order_acq_rel) == 1))
		release_uncached(cache, entry);
}

static inline bool try_hold(struct gmm_rcache *cache, struct rcache_entry *entry,
			    const struct gmm_registration *want)
{
	uint64_t state = load_relaxed(&entry->state);

	/* A needless hold could make another thread's request conflict with it. */
	if ((uintptr_t)want->addr -
		    (uintptr_t)__atomic_load_n(&entry->public.addr, __ATOMIC_RELAXED) >=
	    __atomic_load_n(&entry->public.bytes, __ATOMIC_RELAXED))
		return false;
	do {
		if (!(state & RCACHE_CACHED))
			return false;
	} while (!atomic_compare_exchange_weak_explicit(
		&entry->state, &state, (state + 1) | RCACHE_REFERENCED, memory_order_acquire,
		memory_order_relaxed));
	if (likely(rcache_serves(&entry->public, want) &&
		   track_read_slot(&cache->tracker, entry->handle) == entry->handle))
		return true;
	unhold(cache, entry);
	return false;
}

int gmm_rcache_get(struct gmm_rcache *cache, void *addr, size_t size, uint64_t access,
		   const struct gmm_registration **out)
{
	const struct gmm_registration want = { addr, size, .access = access };
	const uint64_t start = (uintptr_t)addr;
	struct rcache_entry *entry = NULL;
	int ret = rcache_check(cache);
	uint32_t number = 0;
	uint64_t hash;

	if (ret)
		return ret;
	if (!out)
		return fail_null();
	if (!size)
		return fail(-EINVAL, "cannot register 0 bytes");
	if (start + size < start || start + size > UINT64_MAX - cache->page)
		return fail(-EFAULT, "cannot register %zu bytes at %p: they wrap around", size,
			    addr);

	hash = rcache_hash(cache, start);
	while ((number = lossy_index_next(&cache->index, hash, number))) {
		entry = rcache_entry_at(cache, number);
		if (likely(entry && try_hold(cache, entry, &want)))
			break;
	}
	if (unlikely(!number))
		ret = rcache_get_slow(cache, &want, &entry);
	if (!ret)
		*out = &entry->public;
	return ret;
}

void gmm_rcache_put(struct gmm_rcache *cache, const struct gmm_registration *registration)
{
	if (registration && !rcache_check(cache))
		unhold(cache, container_of(registration, struct rcache_entry, public));
}

int gmm_rcache_flush(struct gmm_rcache *cache)
{
	int ret = rcache_check(cache);
	struct list dead;

	if (ret)
		return ret;
	list_init(&dead);
	pthread_mutex_lock(&cache->lock);
	while (!list_empty(&cache->by_age))
		rcache_drop(cache, list_first(&cache->by_age, struct rcache_node, link),
			    &cache->info.evictions, &dead);
	rcache_release(cache, &dead);
	while (cache->dying && rcache_wait(cache))
		;
	pthread_mutex_unlock(&cache->lock);
	return 0;
}

int gmm_rcache_query(struct gmm_rcache *cache, struct gmm_rcache_info *theirs)
{
	struct gmm_rcache_info info;
	int ret = rcache_check(cache);

	if (ret)
		return ret;
	info = with_lock(&cache->lock, cache->info);
	return info_write(theirs, &info);
}
