// SPDX-License-Identifier: MIT
/* Publishes, holds and checks storages. */
#include <inttypes.h>
#include <string.h>

#include "pool/pool.h"
#include "storage/id.h"

int storage_labels_init(struct storage_labels *labels, const char *label, const char *origin)
{
	labels->label = label ? strdup(label) : NULL;
	labels->origin = origin ? strdup(origin) : NULL;
	if ((label && !labels->label) || (origin && !labels->origin)) {
		storage_labels_release(labels);
		return no_memory();
	}
	return 0;
}

gmm_id storage_assign_id(struct storage *s, struct storage_labels *labels)
{
	uint8_t state = s->state & STORAGE_CACHED;

	if ((s->state & STORAGE_LABELED) || !storage_labels_empty(labels)) {
		struct storage_labels old = s->labels;

		s->labels = *labels;
		if (!storage_labels_empty(labels))
			state |= STORAGE_LABELED;
		*labels = old;
	}
	s->state = state;
	s->stale = STALE_NONE;
	s->holds = 1;
	s->id += ID_GENERATION;
	store_release(&s->live, s->id);
	return s->id;
}

gmm_id storage_publish(struct gmm *gmm, struct storage *s, struct storage_labels *labels)
{
	gmm_id id;

	spin_lock(&s->lock);
	store_release(&s->gmm, gmm);
	id = storage_assign_id(s, labels);
	if (s->parent)
		s->state |= STORAGE_LINKED;
	spin_unlock(&s->lock);
	return id;
}

bool storage_try_hold(struct gmm *gmm, struct storage *s, gmm_id id)
{
	bool alive;

	spin_lock(&s->lock);
	alive = load_relaxed(&s->live) == id && (load_relaxed(&s->gmm) == gmm || !gmm);
	s->holds += alive;
	spin_unlock(&s->lock);
	return alive;
}

/* The time is a Lamport clock: exact within a thread, and threads catch up at each new entry. */
bool storage_set_idle(struct gmm *gmm, struct storage *s)
{
	static __thread uint64_t now;

	if (id_exhausted(s))
		return false;
	s->state |= STORAGE_IDLE;
	s->used_at = now = max_u64(now, load_relaxed(&gmm->lru_clock)) + 1;
	return true;
}

void storage_hold(struct storage *s)
{
	spin_lock(&s->lock);
	s->holds++;
	spin_unlock(&s->lock);
}

void storage_unhold(struct storage *s)
{
	bool last;

	spin_lock(&s->lock);
	last = !--s->holds && !storage_make_idle(load_relaxed(&s->gmm), s);
	spin_unlock(&s->lock);
	if (last)
		s->backing->release(s);
}

bool storage_set_fence(struct storage *s, struct fence fence)
{
	struct block *block = s->block;
	bool fenced;

	if (!block || s->place != GMM_DEVICE ||
	    !pool_recycles(load_relaxed(&s->gmm)->pools[s->place], block))
		return false;
	spin_lock(&s->lock);
	fenced = block->fence.heap == fence.heap || fence_passed(&block->fence);
	if (fenced)
		block->fence = fence;
	spin_unlock(&s->lock);
	return fenced;
}

struct fence storage_fence(struct storage *s)
{
	struct storage *owner = storage_owner(s);
	struct fence fence = {};

	spin_lock(&owner->lock);
	if (owner->block)
		fence = owner->block->fence;
	spin_unlock(&owner->lock);
	return fence;
}

int storage_verify(struct storage *s)
{
	struct gmm *gmm = load_relaxed(&s->gmm);
	uint64_t seen, handle;
	int reason;

	if (likely(track_valid(&gmm->tracker, load_acquire(&s->handle))))
		return 0;

	handle = seen = load_acquire(storage_handle(s));
	reason = s->backing->revalidate(s, &handle);
	if (reason < 0)
		return fail_in(reason, "%s", name_of(gmm, s->id));
	if (reason != STALE_NONE) {
		storage_invalidate(gmm, s, reason);
		return fail_stale(gmm, s->id);
	}
	if (handle != seen)
		storage_notify_renewal(gmm, s, handle);
	return 0;
}

int storage_get(struct gmm *gmm, gmm_id id, struct storage **out)
{
	int ret = context_check(gmm);
	struct storage *s;

	if (ret)
		return ret;
	s = id_slot(id);
	if (!s || !storage_try_hold(gmm, s, id))
		return fail_stale(gmm, id);

	if (s->parent && !storage_try_hold(NULL, s->parent, s->parent_id)) {
		storage_invalidate(gmm, s, STALE_ORPHANED);
		ret = fail_stale(gmm, id);
		storage_unhold(s);
		return ret;
	}

	ret = storage_verify(s);
	if (ret)
		storage_put(s);
	else
		*out = s;
	return ret;
}

void storage_put(struct storage *s)
{
	if (s->parent)
		storage_unhold(s->parent);
	storage_unhold(s);
}

static noinline int check_slow(struct gmm *gmm, gmm_id id)
{
	struct storage *s;
	int ret = storage_get(gmm, id, &s);

	if (!ret)
		storage_put(s);
	return ret;
}

int gmm_check(struct gmm *gmm, gmm_id id)
{
	struct storage *s = id_slot(id);

	if (likely(s && load_acquire(&s->live) == id)) {
		uint64_t handle = load_acquire(&s->handle);

		/* Ids do not repeat, so a second match proves that both belong to this id. */
		if (likely(load_acquire(&s->gmm) == gmm && load_relaxed(&s->live) == id &&
			   track_valid(&gmm->tracker, handle)))
			return 0;
	}
	return check_slow(gmm, id);
}

bool storage_in_use(struct storage *s)
{
	return with_lock(&s->lock, s->holds > 1);
}

int storage_check_range(struct storage *s, uint64_t offset, uint64_t extent)
{
	if (offset > s->size || extent > s->size - offset)
		return fail(-EINVAL,
			    "%" PRIu64 " bytes at offset %" PRIu64 " overrun the %zu of %s", extent,
			    offset, s->size, name_of(s->gmm, s->id));
	return 0;
}

bool storage_is_readonly(struct storage *s)
{
	return (s->adopt_flags | storage_owner(s)->adopt_flags) & GMM_ADOPT_READONLY;
}

int storage_check_writable(struct storage *s)
{
	if (storage_is_readonly(s))
		return fail(-EROFS, "%s is read-only", name_of(s->gmm, s->id));
	return 0;
}

void storage_touch(struct storage *s)
{
	struct storage *owner = storage_owner(s);

	spin_lock(&owner->lock);
	owner->state |= STORAGE_TOUCHED;
	spin_unlock(&owner->lock);
	storage_written(s);
}

bool storage_owner_has(struct storage *s, uint8_t flag)
{
	struct storage *owner = storage_owner(s);

	return with_lock(&owner->lock, owner->state & flag);
}

uint64_t storage_owner_version(struct storage *s)
{
	return storage_owner(s)->version;
}

void storage_owner_written(struct storage *s)
{
	storage_owner(s)->version++;
}

bool storage_owner_is_shared(struct storage *s)
{
	return storage_owner_has(s, STORAGE_SHARED);
}
