// SPDX-License-Identifier: MIT
/* The thread that deregisters a range once its pages have changed. No hit relies on it. */
#include <sys/eventfd.h>
#include <unistd.h>

#include "rcache/rcache.h"

struct rcache_pass {
	struct gmm_rcache *cache;
	bool found_stale, found_valid;
};

static void visit(void *arg, size_t slot)
{
	struct rcache_pass *pass = arg;
	struct gmm_rcache *cache = pass->cache;
	struct rcache_node *node;
	struct list dead;

	list_init(&dead);
	pthread_mutex_lock(&cache->lock);
	node = slot < cache->by_slot.capacity ? cache->by_slot.at[slot] : NULL;
	if (node && rcache_is_cached(node))
		*(rcache_revalidate(cache, node, &dead) ? &pass->found_valid : &pass->found_stale) =
			true;
	rcache_release(cache, &dead);
	pthread_mutex_unlock(&cache->lock);
}

static void *reaper_main(void *arg)
{
	struct gmm_rcache *cache = arg;
	struct rcache_pass pass = {};
	uint64_t seen = 0;

	while (track_wait(&cache->tracker, cache->stop_fd, pass.found_valid && !pass.found_stale)) {
		pass = (struct rcache_pass){ cache };
		if (track_changes(&cache->tracker, &seen, visit, &pass))
			continue;
		for (size_t slot = with_lock(&cache->lock, cache->by_slot.capacity); slot--;)
			visit(&pass, slot);
	}
	return NULL;
}

int rcache_start_reaper(struct gmm_rcache *cache)
{
	int ret;

	cache->stop_fd = eventfd(0, EFD_CLOEXEC);
	if (cache->stop_fd < 0)
		return fail_errno("create an eventfd");
	ret = thread_start(&cache->reaper, "gmm-rcache", reaper_main, cache);
	if (ret) {
		close(cache->stop_fd);
		cache->stop_fd = -1;
	}
	return ret;
}

void rcache_stop_reaper(struct gmm_rcache *cache)
{
	if (cache->stop_fd < 0)
		return;
	eventfd_write(cache->stop_fd, 1);
	pthread_join(cache->reaper, NULL);
	close(cache->stop_fd);
}
