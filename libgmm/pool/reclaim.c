// SPDX-License-Identifier: MIT
/*
 * The steps that an allocation takes when it runs out of memory. If they fail, the Python package
 * empties PyTorch's cache and calls again. A callback from here would take the GIL under gmm's
 * locks, and could re-enter PyTorch's allocator, which calls gmm for a MemPool.
 */
#include <string.h>

#include "context/peers.h"
#include "pool/pool.h"
#include "pool/reclaim.h"

/* In order of cost. STEP_WAIT and STEP_DROP_CASTS free blocks, for the next step to release. */
enum {
	STEP_WAIT,
	STEP_TRIM,
	STEP_DROP_CASTS,
	STEP_TRIM_AGAIN,
	STEP_TRIM_PEERS,
	STEP_RECLAIM_PEERS,
	NR_STEPS,
};

/* Trims or fully reclaims the other contexts of the GPU. Returns false if that cannot help. */
static bool take_from_peers(struct gmm *gmm, enum gmm_place place, size_t size, bool fully)
{
	struct gmm_pool_info info;
	struct gmm *peer;
	bool any = false;

	if (place != GMM_DEVICE || !gmm->device->is_gpu)
		return false;
	pool_describe(gmm->pools[place], &info);
	if (info.reserved + size > info.limit)
		return false;
	for_each_peer(peer, gmm) {
		if (strcmp(peer->device->name, gmm->device->name) != 0)
			continue;
		any = true;
		if (fully) {
			gmm_pool_reclaim(peer, place);
		} else {
			context_reclaim(peer, place, RECLAIM_IDLE);
			pool_trim(peer->pools[place], 0);
		}
	}
	return any;
}

/* Returns false if the step cannot have freed anything. */
static bool take_step(struct gmm *gmm, enum gmm_place place, size_t size, unsigned int step)
{
	bool casts = load_acquire(&gmm->cast_cache);
	struct pool *pool = gmm->pools[place];

	switch (step) {
	case STEP_WAIT:
		context_reclaim(gmm, place, RECLAIM_WAIT);
		return true;
	case STEP_TRIM:
		pool_trim(pool, 0);
		return true;
	case STEP_DROP_CASTS:
		/* A request that can never be met is no reason to evict them. */
		if (!casts || size > pool->limit)
			return false;
		context_reclaim(gmm, place, RECLAIM_CACHES);
		return true;
	case STEP_TRIM_AGAIN:
		if (casts)
			pool_trim(pool, 0);
		return casts;
	default:
		return take_from_peers(gmm, place, size, step == STEP_RECLAIM_PEERS);
	}
}

bool reclaim_step(struct gmm *gmm, enum gmm_place place, size_t size, unsigned int *step)
{
	while (*step < NR_STEPS)
		if (take_step(gmm, place, size, (*step)++))
			return true;
	return false;
}

int gmm_pool_reclaim(struct gmm *gmm, uint32_t place)
{
	int ret = context_check(gmm) ?: check_place(place);

	for (unsigned int step = 0; !ret && step < STEP_TRIM_PEERS; step++)
		take_step(gmm, place, 0, step);
	return ret;
}
