// SPDX-License-Identifier: MIT
/* The life and death of a storage. */
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "storage/subrange.h"
#include "storage/id.h"
#include "context/peers.h"
#include "adopt/region.h"
#include "storage/tcache.h"
#include "context/hooks.h"
#include "stream/use.h"

int storage_labels_init(struct notes *labels, const char *label, const char *origin)
{
	labels->label = label ? strdup(label) : NULL;
	labels->origin = origin ? strdup(origin) : NULL;
	if ((label && !labels->label) || (origin && !labels->origin)) {
		notes_release(labels);
		return no_memory();
	}
	return 0;
}

gmm_id storage_assign_id(struct storage *s, struct notes *labels)
{
	uint8_t state = s->state & STORAGE_CACHED;

	if ((s->state & STORAGE_LABELED) || !storage_labels_empty(labels)) {
		struct notes old = s->notes;

		s->notes = *labels;
		if (!storage_labels_empty(labels))
			state |= STORAGE_LABELED;
		*labels = old;
	}
	s->state = state;
	s->fate = FATE_ALIVE;
	s->holds = 1;
	s->id += ID_GENERATION;
	store_release(&s->live, s->id);
	return s->id;
}

gmm_id storage_publish(struct gmm *gmm, struct storage *s, struct notes *labels)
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

static noinline void release_deferred(struct gmm *gmm, struct storage *s)
{
	bool shared = s->state & STORAGE_SHARED;

	s->block->deferred = false;
	gmm->pools[s->place]->deferred -= s->block->size;
	tcache_put(gmm, s);
	/* Last, since gmm_close() may be waiting for just this. */
	if (shared)
		gmm->shared_deferred--;
}

/* Nothing holds it, and nothing can any more. */
static void release(struct storage *s)
{
	struct gmm *gmm = load_relaxed(&s->gmm);

	if (s->region)
		region_detach(gmm->regions, s);
	else if (!s->block)
		id_free_slot(s);
	else if (unlikely(s->block->deferred))
		release_deferred(gmm, s);
	else
		tcache_put(gmm, s);
}

/* @gmm is NULL if the id may be any context's. */
static bool hold(struct gmm *gmm, struct storage *s, gmm_id id)
{
	bool alive;

	spin_lock(&s->lock);
	alive = load_relaxed(&s->live) == id && (load_relaxed(&s->gmm) == gmm || !gmm);
	s->holds += alive;
	spin_unlock(&s->lock);
	return alive;
}

void storage_hold(struct storage *s)
{
	spin_lock(&s->lock);
	s->holds++;
	spin_unlock(&s->lock);
}

static void unhold(struct storage *s)
{
	bool last;

	spin_lock(&s->lock);
	last = !--s->holds && !storage_make_idle(load_relaxed(&s->gmm), s);
	spin_unlock(&s->lock);
	if (last)
		release(s);
}

bool storage_set_fence(struct storage *s, struct fence fence)
{
	struct block *block = s->block;
	bool stamped;

	if (!block || s->place != GMM_DEVICE ||
	    !pool_recycles(load_relaxed(&s->gmm)->pools[s->place], block))
		return false;
	spin_lock(&s->lock);
	stamped = block->fence.heap == fence.heap || fence_passed(&block->fence);
	if (stamped)
		block->fence = fence;
	spin_unlock(&s->lock);
	return stamped;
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

bool storage_observe(struct storage *s, gmm_id id, struct observer *observer)
{
	bool alive;

	spin_lock(&s->lock);
	alive = load_relaxed(&s->live) == id;
	if (alive) {
		list_add(&observer->link, observer->ops->keeps ? s->observers.prev : &s->observers);
		observer->storage = s;
		s->state |= STORAGE_LINKED;
	}
	spin_unlock(&s->lock);
	return alive;
}

void storage_unobserve(struct observer *observer)
{
	struct storage *s = observer->storage;

	if (!s)
		return;
	spin_lock(&s->lock);
	list_del(&observer->link);
	spin_unlock(&s->lock);
	observer->storage = NULL;
}

void storage_let_go(struct storage *s)
{
	struct observer *observer;

	if (!s)
		return;
	list_for_each_entry(observer, &s->observers, link) {
		if (observer->ops->keeps)
			break;
		if (observer->ops->let_go)
			observer->ops->let_go(observer);
	}
}

bool storage_is_kept(const struct storage *s)
{
	const struct observer *observer;

	list_for_each_entry(observer, &s->observers, link)
		if (observer->ops->keeps)
			return true;
	return false;
}

/* Under the storage's lock. The first cause stands. */
static void mark_dead(struct storage *s, enum fate fate)
{
	if (!load_relaxed(&s->live))
		return;
	store_release(&s->live, 0);
	s->fate = fate;
}

/* The caller keeps @s held, since an observer may drop holds. */
void storage_invalidate_locked(struct storage *s, enum fate fate)
{
	if (s->parent && load_relaxed(&s->live))
		span_remove(&load_relaxed(&s->gmm)->subranges, &s->node);
	spin_lock(&s->lock);
	mark_dead(s, fate);
	spin_unlock(&s->lock);

	while (!list_empty(&s->observers)) {
		struct observer *observer = list_first(&s->observers, struct observer, link);

		storage_unobserve(observer);
		observer->ops->notify(observer, s);
	}
}

static void storage_kill(struct gmm *gmm, struct storage *s, enum fate fate)
{
	struct gmm *peer;

	pthread_mutex_lock(&gmm->observer_lock);
	storage_invalidate_locked(s, fate);
	if (s->block && gmm->subranges)
		subrange_invalidate_all(gmm, s);
	pthread_mutex_unlock(&gmm->observer_lock);

	if (!s->block || !gmm->has_shared || !storage_is_shared(s))
		return;
	for_each_peer(peer, gmm) {
		pthread_mutex_lock(&peer->observer_lock);
		subrange_invalidate_all(peer, s);
		pthread_mutex_unlock(&peer->observer_lock);
	}
}

static void announce_renewal(struct gmm *gmm, struct storage *s, uint64_t handle)
{
	struct observer *observer;

	pthread_mutex_lock(&gmm->observer_lock);
	list_for_each_entry(observer, &s->observers, link)
		observer->ops->notify(observer, s);
	store_release(storage_handle(s), handle);
	pthread_mutex_unlock(&gmm->observer_lock);
}

int storage_verify(struct storage *s)
{
	struct gmm *gmm = load_relaxed(&s->gmm);
	uint64_t seen = load_acquire(&s->handle), handle;
	int fate;

	if (likely(track_valid(&gmm->tracker, seen)))
		return 0;

	if (s->region) {
		fate = region_settle(gmm->regions, s->region, &handle);
	} else {
		const struct storage *owner = storage_owner(s);
		struct gmm *home = load_relaxed(&owner->gmm);

		seen = load_acquire(storage_handle(s));
		if (track_valid(&home->tracker, seen))
			return 0;
		fate = pool_revalidate(home->pools[owner->place], owner->block, &handle);
	}
	if (fate < 0)
		return fail_in(fate, "%s", name_of(gmm, s->id));
	if (fate != FATE_ALIVE) {
		storage_kill(gmm, s, fate);
		return fail_stale(gmm, s->id);
	}
	if (handle != seen)
		announce_renewal(gmm, s, handle);
	return 0;
}

int storage_get(struct gmm *gmm, gmm_id id, struct storage **out)
{
	int ret = context_check(gmm);
	struct storage *s;

	if (ret)
		return ret;
	s = id_slot(id);
	if (!s || !hold(gmm, s, id))
		return fail_stale(gmm, id);

	if (s->parent && !hold(NULL, s->parent, s->parent_id)) {
		storage_kill(gmm, s, STALE_ORPHANED);
		ret = fail_stale(gmm, id);
		unhold(s);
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
		unhold(s->parent);
	unhold(s);
}

static noinline int check_slowly(struct gmm *gmm, gmm_id id)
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

		/* Ids do not repeat, so a second match proves that both belong to this tenant. */
		if (likely(load_acquire(&s->gmm) == gmm && load_relaxed(&s->live) == id &&
			   track_valid(&gmm->tracker, handle)))
			return 0;
	}
	return check_slowly(gmm, id);
}

bool storage_in_use(struct storage *s)
{
	bool ret;

	spin_lock(&s->lock);
	ret = s->holds > 1;
	spin_unlock(&s->lock);
	return ret;
}

/* It is dead, so its holds can only drain. Those that no stream has are calls in progress. */
static void wait_until_unused(struct gmm *gmm, struct storage *s)
{
	while (storage_in_use(s)) {
		stream_wait_storage(gmm, s);
		if (storage_in_use(s))
			usleep(50);
	}
}

/* Drops gmm_free()'s hold on owned storage, which is counted as deferred if others remain. */
static void unhold_freed(struct gmm *gmm, struct storage *s)
{
	bool last;

	spin_lock(&s->lock);
	last = !--s->holds;
	if (!last) {
		s->block->deferred = true;
		gmm->pools[s->place]->deferred += s->block->size;
		if (s->state & STORAGE_SHARED)
			gmm->shared_deferred++;
	}
	spin_unlock(&s->lock);
	if (last)
		release(s);
}

/* The parent has the uses, but the caller may hand the memory back to its owner's code next. */
static void wait_for_foreign_child(struct gmm *gmm, struct storage *s)
{
	if (!hold(NULL, s->parent, s->parent_id))
		return;
	if (load_relaxed(&s->parent->gmm) != gmm)
		use_wait_all(s);
	unhold(s->parent);
}

/* The caller has marked it freed, so its uses no longer change. */
static noinline int free_slowly(struct gmm *gmm, struct storage *s, struct use *uses)
{
	int ret = s->block ? 0 : use_check_all(uses);

	spin_lock(&s->lock);
	s->state &= ret ? ~STORAGE_FREED : ~STORAGE_DECLARED;
	spin_unlock(&s->lock);
	if (ret)
		return fail_in(ret, "cannot wait for the work on %s", name_of(gmm, s->id));

	storage_kill(gmm, s, FATE_FREED);
	if (tracing())
		tracer_freed(s->id);
	use_retire_all(s, uses);
	if (s->block) {
		unhold_freed(gmm, s);
	} else {
		if (s->parent)
			wait_for_foreign_child(gmm, s);
		wait_until_unused(gmm, s);
		unhold(s);
	}
	context_tidy(gmm);
	return 0;
}

int gmm_free(struct gmm *gmm, gmm_id id)
{
	int ret = context_check(gmm);
	bool simple, parked;
	struct storage *s;
	struct use *uses;

	if (ret)
		return ret;
	s = id_slot(id);
	if (!s)
		return fail_stale(gmm, id);

	spin_lock(&s->lock);
	if (s->id != id || load_relaxed(&s->gmm) != gmm || (s->state & STORAGE_FREED)) {
		spin_unlock(&s->lock);
		return fail_stale(gmm, id);
	}
	s->state |= STORAGE_FREED;
	uses = s->state & STORAGE_DECLARED ? s->uses : NULL;
	simple = s->holds == 1 && !(s->state & (STORAGE_LINKED | STORAGE_DECLARED));
	if (simple) {
		mark_dead(s, FATE_FREED);
		s->holds = 0;
	}
	parked = simple && storage_make_idle(gmm, s);
	spin_unlock(&s->lock);

	if (!simple)
		return free_slowly(gmm, s, uses);
	if (tracing())
		tracer_freed(id);
	if (!parked)
		release(s);
	return 0;
}

int storage_check_range(struct storage *s, uint64_t offset, uint64_t extent)
{
	if (offset > s->size || extent > s->size - offset)
		return fail(-EINVAL,
			    "%" PRIu64 " bytes at offset %" PRIu64 " overrun the %zu of %s", extent,
			    offset, s->size, name_of(s->gmm, s->id));
	return 0;
}

int storage_check_writable(struct storage *s)
{
	if (s->adopt_flags & GMM_ADOPT_READONLY)
		return fail(-EROFS, "%s is read-only", name_of(s->gmm, s->id));
	return 0;
}

void storage_written(struct storage *s)
{
	if (s->region)
		region_written(load_relaxed(&s->gmm)->regions, s->region);
	else
		storage_owner(s)->version++;
}

uint64_t storage_version(struct storage *s)
{
	return s->region ? region_version(load_relaxed(&s->gmm)->regions, s->region) :
			   storage_owner(s)->version;
}

void storage_touch(struct storage *s)
{
	struct storage *owner = storage_owner(s);

	spin_lock(&owner->lock);
	owner->state |= STORAGE_TOUCHED;
	spin_unlock(&owner->lock);
	storage_written(s);
}

bool storage_touched(struct storage *s)
{
	struct storage *owner = storage_owner(s);
	bool touched;

	spin_lock(&owner->lock);
	touched = owner->state & STORAGE_TOUCHED;
	spin_unlock(&owner->lock);
	return touched;
}

bool storage_is_shared(struct storage *s)
{
	struct storage *owner = storage_owner(s);
	bool shared;

	if (s->region)
		return s->region->shared;
	spin_lock(&owner->lock);
	shared = owner->state & STORAGE_SHARED;
	spin_unlock(&owner->lock);
	return shared;
}

enum memory_kind storage_memory(const struct storage *s)
{
	if (s->region)
		return s->place == GMM_DEVICE ? MEMORY_DEVICE : MEMORY_PAGEABLE;
	return block_memory((s->parent ? s->parent : s)->block);
}
