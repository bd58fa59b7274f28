// SPDX-License-Identifier: MIT
/*
 * Ends every use of an arena that is going to sleep: queued work, graphs' jobs, loads and saves.
 *
 * A job counts itself among an arena's users and then checks that it is awake; a sleep marks it
 * asleep and then waits for the users. Graphs drop their jobs at a sleep, so a launch pays nothing
 * for the check, and its next job finds the arena asleep.
 */
#include <unistd.h>

#include "context/peers.h"
#include "sleep/sleep.h"
#include "storage/id.h"
#include "stream/wait.h"

#define POLL_MICROSECONDS 200

/* Its graphs drop their jobs. A sub-range in the tree is alive, and stays so under the lock. */
static void notify_subranges(const struct gmm_arena *arena, struct gmm *gmm)
{
	struct span *node;

	pthread_mutex_lock(&gmm->observer_lock);
	span_for_each(node, gmm->subranges, arena->segment->span.start, arena->segment->span.end)
		storage_notify_locked(container_of(node, struct storage, node));
	pthread_mutex_unlock(&gmm->observer_lock);
}

static int notify_storages(struct gmm_arena *arena)
{
	struct gmm *gmm = arena->gmm;
	id_vec ids = {};
	int ret = arena_list(arena, &ids);

	for (size_t i = 0; i < ids.count && !ret; i++) {
		struct storage *s;

		if (storage_get(gmm, ids.at[i], &s))
			continue;
		pthread_mutex_lock(&gmm->observer_lock);
		storage_notify_locked(s);
		pthread_mutex_unlock(&gmm->observer_lock);
		storage_put(s);
	}
	free(ids.at);
	return ret;
}

/* A graph that was being bound can get its job after one round, so there may be more. */
int sleep_quiesce(struct gmm_arena *arena)
{
	struct gmm *gmm = arena->gmm, *peer;

	for (;;) {
		int ret = notify_storages(arena) ?: stream_wait_device(gmm);

		if (ret)
			return ret;
		notify_subranges(arena, gmm);
		stream_wait_all(gmm);
		if (gmm->has_shared) {
			for_each_peer(peer, gmm) {
				notify_subranges(arena, peer);
				stream_wait_all(peer);
			}
		}
		if (!arena->users)
			return 0;
		usleep(POLL_MICROSECONDS);
	}
}
