/* SPDX-License-Identifier: MIT */
/*
 * A trim releases only empty host segments. A purge also returns the pages of the free blocks in
 * the others. The addresses stay reserved, and the pages fault in again when they are used. Free
 * bytes that have not been purged are dirty.
 */
#ifndef POOL_PURGE_H
#define POOL_PURGE_H

#include "pool/pool.h"

/* See gmm_pool_purge(). */
void pool_purge(struct pool *pool, uint64_t keep);
/* Re-enables huge pages in a block that is about to be filled. Caller holds reserve_lock. */
void pool_restore_huge_pages(const struct pool *pool, const struct block *block);

#endif /* POOL_PURGE_H */
