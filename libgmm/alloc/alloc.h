/* SPDX-License-Identifier: MIT */
#ifndef ALLOC_ALLOC_H
#define ALLOC_ALLOC_H

#include "pool/pool.h"

/* A flag of the library's own, for host storage that the application never sees: see ZONE_STAGING. */
#define ALLOC_STAGING (1U << 31)

/* @opts has been checked. @addr is 0, or where in their arena it is to lie. */
int storage_alloc_at(struct gmm *gmm, uint64_t addr, size_t size, const struct gmm_alloc_opts *opts,
		     gmm_id *out);

static inline int storage_alloc(struct gmm *gmm, size_t size, const struct gmm_alloc_opts *opts,
				gmm_id *out)
{
	return storage_alloc_at(gmm, 0, size, opts, out);
}

/*
 * A block that no work needs, for the library's own use; on the host, one that forked children
 * do not get. pool_free() takes it back.
 */
int block_alloc(struct gmm *gmm, enum gmm_place place, size_t size, struct block **out);

/* Brings back to a pool all that is due to it without waiting. */
void gather_blocks(struct gmm *gmm, enum gmm_place place);

#endif /* ALLOC_ALLOC_H */
