/* SPDX-License-Identifier: MIT */
#ifndef POOL_STAGING_H
#define POOL_STAGING_H

#include "pool/pool.h"

/* Gives back empty segments of the host pool's ZONE_STAGING, until at most @keep bytes are free. */
void staging_trim(struct pool *pool, uint64_t keep);

#endif /* POOL_STAGING_H */
