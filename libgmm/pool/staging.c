// SPDX-License-Identifier: MIT
#include "pool/internal.h"
#include "pool/staging.h"

void staging_trim(struct pool *pool, uint64_t keep)
{
	const struct zone *zone = &pool->zones[ZONE_STAGING];
	uint64_t unused;

	pthread_mutex_lock(&pool->reserve_lock);
	spin_lock(&pool->lock);
	unused = zone->free.bytes;
	spin_unlock(&pool->lock);
	if (pool_caches(pool) && unused > keep)
		pool_remove_empty_segments(pool, zone, pool->reserved - (unused - keep));
	pthread_mutex_unlock(&pool->reserve_lock);
}
