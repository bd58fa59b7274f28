/* SPDX-License-Identifier: MIT */
#ifndef STORAGE_STAGING_H
#define STORAGE_STAGING_H

#include "storage/pool.h"

/* Gives back empty segments of the host pool's ZONE_STAGING, until at most @keep bytes are free. */
void staging_trim(struct pool *pool, uint64_t keep);

#endif /* STORAGE_STAGING_H */
