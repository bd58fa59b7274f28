/* SPDX-License-Identifier: MIT */
#ifndef ALLOC_ALLOC_H
#define ALLOC_ALLOC_H

#include "pool/pool.h"
#include "storage/storage.h"

/* A flag of the library's own, for host storage that the application never sees: see ZONE_STAGING. */
#define ALLOC_STAGING (1U << 31)

/* @opts has been checked. @addr is 0, or where in their arena it is to lie. */
int alloc_storage_at(struct gmm *gmm, uint64_t addr, size_t size, const struct gmm_alloc_opts *opts,
		     gmm_id *out);

static inline int alloc_storage(struct gmm *gmm, size_t size, const struct gmm_alloc_opts *opts,
				gmm_id *out)
{
	return alloc_storage_at(gmm, 0, size, opts, out);
}

/*
 * A block that no work needs, for the library's own use; on the host, one that forked children
 * do not get. pool_free() takes it back.
 */
int alloc_block(struct gmm *gmm, enum gmm_place place, size_t size, struct block **out);

/* Tries to have @bytes free in one piece in each zone, ahead of many allocations. */
void alloc_expect(struct gmm *gmm, enum gmm_place place, const uint64_t bytes[POOL_ZONES]);

/* For gmm_close(). Frees the shared storage of @gmm, and waits until no context holds any. */
void alloc_free_shared(struct gmm *gmm);

#endif /* ALLOC_ALLOC_H */
