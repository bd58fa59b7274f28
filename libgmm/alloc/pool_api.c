// SPDX-License-Identifier: MIT
/* The public calls on a pool. */
#include "core/opts.h"
#include "pool/pool.h"
#include "stream/wait.h"

static int check_and_reclaim(struct gmm *gmm, uint32_t place)
{
	int ret = context_check(gmm) ?: check_place(place);

	if (!ret)
		context_reclaim(gmm, place, RECLAIM_IDLE);
	return ret;
}

int gmm_pool_set_limit(struct gmm *gmm, uint32_t place, uint64_t bytes)
{
	int ret = check_and_reclaim(gmm, place);

	if (!ret)
		pool_set_limit(gmm->pools[place], bytes);
	return ret;
}

int gmm_pool_trim(struct gmm *gmm, uint32_t place, uint64_t keep)
{
	int ret = check_and_reclaim(gmm, place);

	if (!ret)
		pool_trim(gmm->pools[place], keep);
	return ret;
}

int gmm_pool_purge(struct gmm *gmm, uint64_t keep)
{
	int ret = check_and_reclaim(gmm, GMM_HOST);

	if (!ret)
		pool_purge(gmm->pools[GMM_HOST], keep);
	return ret;
}

int gmm_pool_query(struct gmm *gmm, uint32_t place, struct gmm_pool_info *theirs)
{
	struct gmm_pool_info info = {};
	int ret = check_and_reclaim(gmm, place);

	if (ret)
		return ret;
	pool_describe(gmm->pools[place], &info);
	return info_write(theirs, &info);
}

int gmm_flush(struct gmm *gmm)
{
	int ret = context_check(gmm);

	if (ret)
		return ret;
	pthread_mutex_lock(&gmm->regions->lock);
	regcache_shrink(gmm->regions, 0);
	pthread_mutex_unlock(&gmm->regions->lock);

	/* Queued copies may have borrowed some of those registrations. */
	stream_wait_all(gmm);
	return 0;
}
