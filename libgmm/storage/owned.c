// SPDX-License-Identifier: MIT
/* The backings for memory in a pool: owned storage, and sub-ranges, which forward to it. */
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
	const struct storage *owner = storage_owner(s);
	struct gmm *gmm = load_relaxed(&owner->gmm);

	if (track_valid(&gmm->tracker, *handle))
		return STALE_NONE;
	return pool_revalidate(gmm->pools[owner->place], owner->block, handle);
}

static uint64_t version(struct storage *s)
{
	return storage_owner(s)->version;
}

static void written(struct storage *s)
{
	storage_owner(s)->version++;
}

static enum memory_kind memory(struct storage *s)
{
	return block_memory(storage_owner(s)->block);
}

static bool is_shared(struct storage *s)
{
	return storage_owner_has(s, STORAGE_SHARED);
}

static enum gmm_guarantee guarantee(struct storage *s)
{
	return GMM_OWNED;
}

const struct backing_ops storage_owned_ops = {
	release_block, revalidate, version, written, memory, is_shared, guarantee,
};

const struct backing_ops storage_subrange_ops = {
	id_free_slot, revalidate, version, written, memory, is_shared, guarantee,
};
