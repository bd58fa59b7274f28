/* SPDX-License-Identifier: MIT */
/*
 * Cuts *segments* from the system or the driver into *blocks*. The bookkeeping
 * lies outside the memory, since the CPU cannot touch a GPU's. A pool knows
 * nothing of streams: a block comes back only when no work uses it.
 */
#ifndef STORAGE_POOL_H
#define STORAGE_POOL_H

#include "storage/context.h"

#define POOL_ALIGN 256

struct pool;

struct block {
	char *addr;
	size_t size;
	_Atomic gmm_id owner; /* the user's to set; 0 while free */

	/* The pool's own. */
	bool is_free;
	struct segment *segment;
	struct list neighbours; /* by address, within the segment */
	struct list bin;
};

int pool_create(struct device *device, enum gmm_place place, struct pool **out);
void pool_destroy(struct pool *pool);

/* Unless it may @grow, it fails without a message. */
int pool_alloc(struct pool *pool, size_t size, bool grow, struct block **out);
void pool_free(struct pool *pool, struct block *block);

/* Tries to have @size bytes free in one piece, ahead of many allocations. */
void pool_expect(struct pool *pool, size_t size);

/* Whether any of these bytes are the pool's. *@owner is that of the first one, or 0. */
bool pool_find(struct pool *pool, const void *addr, size_t size, gmm_id *owner);

enum memory_kind block_memory(const struct block *block);

static inline size_t pool_rounded(size_t size)
{
	return align_up(size ? size : 1, POOL_ALIGN);
}

#endif /* STORAGE_POOL_H */
