// SPDX-License-Identifier: MIT
#include "storage/alloc.h"
#include "storage/reclaim.h"
#include "storage/stream.h"

/* From the cheapest loss to the dearest. Each of the first and the third frees blocks. */
enum {
	STEP_WAIT,
	STEP_TRIM,
	STEP_DROP_CASTS,
	STEP_TRIM_AGAIN,
};

static void wait_for_blocks(struct gmm *gmm, enum gmm_place place)
{
	streams_wait(gmm);
	gather_blocks(gmm, place);
}

bool reclaim_step(struct gmm *gmm, enum gmm_place place, size_t size, unsigned int *step)
{
	struct hoard *casts = load_acquire(&gmm->hoard);
	struct pool *pool = gmm->pools[place];

	switch ((*step)++) {
	case STEP_WAIT:
		wait_for_blocks(gmm, place);
		return true;
	case STEP_DROP_CASTS:
		/* A request that can never be met is no reason to lose them. */
		if (!casts || size > pool->limit)
			return false;
		casts->give_up(casts, place);
		wait_for_blocks(gmm, place);
		return true;
	case STEP_TRIM:
	case STEP_TRIM_AGAIN:
		pool_trim(pool, 0);
		return true;
	default:
		return false;
	}
}

int gmm_pool_reclaim(struct gmm *gmm, uint32_t place)
{
	int ret = context_check(gmm) ?: check_place(place);
	unsigned int step = 0;

	while (!ret && reclaim_step(gmm, place, 0, &step))
		;
	return ret;
}
