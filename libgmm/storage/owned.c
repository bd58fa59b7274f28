// SPDX-License-Identifier: MIT
/* The backing of storage in a pool. */
#include "storage/id.h"
#include "storage/tcache.h"

static noinline void release_deferred(struct gmm *gmm, struct storage *s)
{
	bool shared = s->state & STORAGE_SHARED;

	s->block->deferred = false;
	gmm->pools[s->place]->deferred -= s->block->size;
	tcache_put(gmm, s);
	/* Last, since gmm_close() may be waiting only for this. */
	if (shared)
		gmm->shared_deferred--;
}

static void release_block(struct storage *s)
{
	struct gmm *gmm = load_relaxed(&s->gmm);

	if (unlikely(s->block->deferred))
		release_deferred(gmm, s);
	else
		tcache_put(gmm, s);
}

static int revalidate(struct storage *s, uint64_t *handle)
{
	struct gmm *gmm = load_relaxed(&s->gmm);

	if (track_valid(&gmm->tracker, *handle))
		return STALE_NONE;
	return pool_revalidate(gmm->pools[s->place], s->block, handle);
}

static enum memory_kind memory(struct storage *s)
{
	return block_memory(s->block);
}

static enum gmm_guarantee guarantee(struct storage *s)
{
	return GMM_OWNED;
}

const struct backing_ops storage_owned_ops = {
	.release = release_block,
	.revalidate = revalidate,
	.version = storage_owner_version,
	.written = storage_owner_written,
	.memory = memory,
	.is_shared = storage_owner_is_shared,
	.guarantee = guarantee,
	.owned = true,
};
