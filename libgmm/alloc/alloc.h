/* SPDX-License-Identifier: MIT */
#ifndef ALLOC_ALLOC_H
#define ALLOC_ALLOC_H

#include "pool/pool.h"
#include "storage/storage.h"

/* An internal flag, for host storage that the application never sees: see ZONE_STAGING. */
#define ALLOC_STAGING (1U << 31)

/* Like gmm_alloc(), with @opts already checked. @addr is 0, or an address in @opts->arena. */
int alloc_storage_at(struct gmm *gmm, uint64_t addr, size_t size, const struct gmm_alloc_opts *opts,
		     gmm_id *out);

static inline int alloc_storage(struct gmm *gmm, size_t size, const struct gmm_alloc_opts *opts,
				gmm_id *out)
{
	return alloc_storage_at(gmm, 0, size, opts, out);
}

/*
 * Allocates a block for internal use that no queued work needs. Forked children do not inherit a
 * host block. Free it with pool_free().
 */
int alloc_block(struct gmm *gmm, enum gmm_place place, size_t size, struct block **out);

/* Tries to have @bytes free in one piece in each zone, ahead of many allocations. */
void alloc_expect(struct gmm *gmm, enum gmm_place place, const uint64_t bytes[POOL_ZONES]);

/* For gmm_close(). Frees the shared storage of @gmm, and waits until no context holds any. */
void alloc_free_shared(struct gmm *gmm);

/* Frees an id from adopt_for_copy(). It waits for the copy only if the memory is not gmm's own. */
void alloc_free_after_copy(struct gmm *gmm, gmm_id id);

#endif /* ALLOC_ALLOC_H */
