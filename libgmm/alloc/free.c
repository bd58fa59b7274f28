// SPDX-License-Identifier: MIT
/* gmm_free(), for every kind of storage. */
#include <unistd.h>

#include "alloc/alloc.h"
#include "context/hooks.h"
#include "context/peers.h"
#include "storage/id.h"
#include "stream/use.h"

/* @s is dead, so it gains no holds. Holds that no stream has belong to calls in progress. */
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
		s->backing->release(s);
}

/* The parent has the uses, but the caller may next return the memory to its owner's code. */
static void wait_for_foreign_subrange(struct gmm *gmm, struct storage *s)
{
	if (!storage_try_hold(NULL, s->parent, s->parent_id))
		return;
	if (load_relaxed(&s->parent->gmm) != gmm)
		use_wait_all(s);
	storage_unhold(s->parent);
}

/* The caller has marked it freed, so its uses no longer change. */
static noinline int free_slow(struct gmm *gmm, struct storage *s, struct use *uses)
{
	int ret = s->backing->owned ? 0 : use_check_all(uses);

	spin_lock(&s->lock);
	s->state &= ret ? ~STORAGE_FREED : ~STORAGE_DECLARED;
	spin_unlock(&s->lock);
	if (ret)
		return fail_in(ret, "cannot wait for the work on %s", name_of(gmm, s->id));

	storage_invalidate(gmm, s, STALE_FREED);
	call_trace_hook(storage_freed, s->id);
	use_retire_all(s, uses);
	if (s->block) {
		unhold_freed(gmm, s);
	} else if (s->backing->owned) {
		storage_unhold(s);
	} else {
		if (s->parent)
			wait_for_foreign_subrange(gmm, s);
		wait_until_unused(gmm, s);
		storage_unhold(s);
	}
	context_tidy(gmm);
	return 0;
}

int gmm_free(struct gmm *gmm, gmm_id id)
{
	int ret = context_check(gmm);
	bool simple, idle;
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
		storage_mark_dead(s, STALE_FREED);
		s->holds = 0;
	}
	idle = simple && storage_make_idle(gmm, s);
	spin_unlock(&s->lock);

	if (!simple)
		return free_slow(gmm, s, uses);
	call_trace_hook(storage_freed, id);
	if (!idle)
		s->backing->release(s);
	return 0;
}

void alloc_free_after_copy(struct gmm *gmm, gmm_id id)
{
	struct storage *s = id_slot(id);

	if (!s->parent) {
		gmm_free(gmm, id);
		return;
	}
	spin_lock(&s->lock);
	s->state |= STORAGE_FREED;
	spin_unlock(&s->lock);
	storage_invalidate(gmm, s, STALE_FREED);
	call_trace_hook(storage_freed, id);
	storage_unhold(s);
}

static void free_if_shared(struct gmm *gmm, struct storage *s)
{
	struct gmm *peer;
	bool shared, freed;

	spin_lock(&s->lock);
	shared = load_relaxed(&s->gmm) == gmm && s->holds && (s->state & STORAGE_SHARED);
	freed = s->state & STORAGE_FREED;
	s->holds += shared;
	spin_unlock(&s->lock);
	if (!shared)
		return;

	if (!freed)
		gmm_free(gmm, s->id);
	while (storage_in_use(s)) {
		for_each_peer(peer, gmm)
			stream_release_storage(peer, s);
		if (storage_in_use(s))
			usleep(50);
	}
	storage_put(s);
}

void alloc_free_shared(struct gmm *gmm)
{
	if (!gmm->has_shared)
		return;
	for (struct storage *s = NULL; (s = id_next_slot(gmm, s));)
		free_if_shared(gmm, s);
	/* A thread of another context may still be returning a block to the pool. */
	while (gmm->shared_deferred)
		usleep(50);
}
