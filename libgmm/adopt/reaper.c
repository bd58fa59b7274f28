// SPDX-License-Identifier: MIT
/*
 * The reaper thread revalidates each region that gmm.ko reports an event on, so that a stale
 * region's pin and registration are released without waiting for a look-up. No check relies on it.
 */
#include <sys/eventfd.h>
#include <unistd.h>

#include "adopt/region.h"

struct reaper {
	struct region_table *regions;
	pthread_t thread;
	int stop_fd;
	bool found_stale, found_alive; /* in this pass */
	bool must_rescan; /* some region could not be revalidated */
	VEC(gmm_id) users;
};

static struct region *region_in(struct region_table *regions, size_t slot)
{
	return slot < regions->by_slot.capacity ? regions->by_slot.at[slot] : NULL;
}

static void visit(void *arg, size_t slot)
{
	struct reaper *reaper = arg;
	struct region_table *regions = reaper->regions;
	struct storage *s;

	reaper->users.count = 0;
	pthread_mutex_lock(&regions->lock);
	if (region_in(regions, slot)) {
		int reason = region_revalidate_locked(regions, region_in(regions, slot));

		reaper->must_rescan |= reason < 0;
		reaper->found_stale |= reason > STALE_NONE;
		reaper->found_alive |= reason <= STALE_NONE;
	}
	if (region_in(regions, slot))
		list_for_each_entry(s, &region_in(regions, slot)->users, link)
			vec_push(&reaper->users, load_acquire(&s->live));
	pthread_mutex_unlock(&regions->lock);

	/* This notifies the graphs that bind them, which then release the registration. */
	for (size_t i = 0; i < reaper->users.count; i++)
		gmm_check(regions->gmm, reaper->users.at[i]);
}

static void visit_all(struct reaper *reaper)
{
	size_t slots = with_lock(&reaper->regions->lock, reaper->regions->by_slot.capacity);

	for (size_t slot = 0; slot < slots; slot++)
		visit(reaper, slot);
}

static void *reaper_main(void *arg)
{
	struct reaper *reaper = arg;
	struct tracker *tracker = &reaper->regions->gmm->tracker;
	uint64_t seen = 0;

	while (track_wait(tracker, reaper->stop_fd, reaper->found_alive && !reaper->found_stale)) {
		reaper->found_stale = reaper->found_alive = false;
		if (!track_changes(tracker, &seen, visit, reaper) || reaper->must_rescan) {
			reaper->must_rescan = false;
			visit_all(reaper);
		}
		if (!reaper->must_rescan)
			store_release(&reaper->regions->cache.reaped_epoch, seen);
		/* Finished work may be all that still holds a stale registration. */
		if (reaper->found_stale)
			context_shrink(reaper->regions->gmm, SHRINKER_STREAMS, GMM_HOST,
				       RECLAIM_IDLE);
	}
	return NULL;
}

int region_start_reaper(struct region_table *regions)
{
	struct reaper *reaper;
	int ret;

	if (regions->reaper)
		return 0;
	reaper = calloc(1, sizeof(*reaper));
	if (!reaper)
		return no_memory();
	reaper->regions = regions;
	reaper->stop_fd = eventfd(0, EFD_CLOEXEC);
	if (reaper->stop_fd < 0) {
		ret = fail_errno("create an eventfd");
		goto err_free;
	}
	ret = thread_start(&reaper->thread, "gmm-reaper", reaper_main, reaper);
	if (ret)
		goto err_close;
	regions->reaper = reaper;
	return 0;

err_close:
	close(reaper->stop_fd);
err_free:
	free(reaper);
	return ret;
}

void region_stop_reaper(struct region_table *regions)
{
	struct reaper *reaper = regions->reaper;

	if (!reaper)
		return;
	eventfd_write(reaper->stop_fd, 1);
	pthread_join(reaper->thread, NULL);
	close(reaper->stop_fd);
	free(reaper->users.at);
	free(reaper);
}
