// SPDX-License-Identifier: MIT
#include <string.h>

#include "context/hooks.h"
#include "context/peers.h"
#include "pool/pool.h"
#include "storage/id.h"
#include "storage/subrange.h"

static int revalidate(struct storage *s, uint64_t *handle)
{
	return s->parent->backing->revalidate(s->parent, handle);
}

static enum memory_kind memory(struct storage *s)
{
	return storage_memory(s->parent);
}

static enum gmm_guarantee guarantee(struct storage *s)
{
	return s->parent->backing->guarantee(s->parent);
}

static void unlink_subrange(struct storage *s)
{
	span_remove(&load_relaxed(&s->gmm)->subranges, &s->node);
}

static const struct backing_ops subrange_ops = {
	.release = id_free_slot,
	.revalidate = revalidate,
	.version = storage_owner_version,
	.written = storage_owner_written,
	.memory = memory,
	.is_shared = storage_owner_is_shared,
	.guarantee = guarantee,
	.unlink = unlink_subrange,
};

/* The host backend's device memory is host memory to a GPU. */
static int place_in(const struct gmm *gmm, struct storage *parent, uint32_t flags,
		    enum gmm_place *place)
{
	const struct device *theirs = load_relaxed(&parent->gmm)->device;
	bool same = (flags & ADOPT_ON_PEER) || !strcmp(theirs->name, gmm->device->name);

	*place = same ? parent->place : GMM_HOST;
	if (!same && storage_memory(parent) == MEMORY_DEVICE)
		return fail(-EXDEV, "it is on %s, and this context is on %s; see gmm_copy_peer()",
			    theirs->name, gmm->device->name);
	return 0;
}

/* Makes the parent's invalidation look for sub-ranges. Returns false if it is dead already. */
static bool link_parent(struct storage *parent, bool shared)
{
	bool alive;

	spin_lock(&parent->lock);
	alive = load_relaxed(&parent->live) && !(parent->state & STORAGE_FREED);
	if (alive)
		parent->state |= STORAGE_LINKED | (shared ? STORAGE_SHARED : 0);
	spin_unlock(&parent->lock);
	return alive;
}

/* @s has its place set. If the parent has died since it was held, the new id is stale. */
static gmm_id publish(struct gmm *gmm, struct storage *s, struct storage *parent,
		      const struct adopt_key *key, struct storage_labels *labels)
{
	struct gmm *owner = load_relaxed(&parent->gmm);
	uint64_t handle = load_acquire(&parent->handle);
	gmm_id id;

	s->addr = (char *)(uintptr_t)key->start;
	s->size = key->end - key->start;
	s->adopt_flags = key->flags;
	s->backing = &subrange_ops;
	s->block = NULL;
	s->region = NULL;
	s->parent = parent;
	s->parent_id = parent->id;
	s->node = (struct span){ key->start, key->end };
	store_relaxed(&s->parent_handle, handle);
	store_release(&s->handle, handle && owner != gmm ? TRACK_SLOW_PATH : handle);
	if (owner != gmm)
		owner->has_shared = true;

	pthread_mutex_lock(&gmm->observer_lock);
	id = storage_publish(gmm, s, labels);
	span_insert(&gmm->subranges, &s->node);
	if (!link_parent(parent, owner != gmm))
		storage_invalidate_locked(s, STALE_ORPHANED);
	pthread_mutex_unlock(&gmm->observer_lock);
	return id;
}

bool subrange_find_parent(struct gmm *gmm, const void *addr, size_t size, gmm_id *id)
{
	struct span *node;

	if (pool_find_owner(gmm, addr, size, id))
		return true;
	if (!load_acquire(&gmm->has_mapped))
		return false;
	pthread_mutex_lock(&gmm->observer_lock);
	node = span_find(gmm->mapped, NULL, (uintptr_t)addr, (uintptr_t)addr + 1);
	if (node)
		*id = container_of(node, struct mapped_range, node)->id;
	pthread_mutex_unlock(&gmm->observer_lock);
	return node;
}

static int adopt_from(struct gmm *gmm, struct gmm *owner, const struct adopt_key *key,
		      struct storage_labels *labels, gmm_id *out)
{
	const void *addr = (void *)(uintptr_t)key->start;
	struct storage *parent, *s;
	enum gmm_place place;
	gmm_id id;
	int ret;

	if (!subrange_find_parent(owner, addr, key->end - key->start, &id))
		return 1;
	if (storage_get(owner, id, &parent)) {
		/* Mapped storage that this check has found stale is ordinary memory from now on. */
		if (!subrange_find_parent(owner, addr, key->end - key->start, &id))
			return 1;
		return fail(-EINVAL, "it overlaps gmm's own memory, and starts in no live storage");
	}
	if (key->end - (uintptr_t)parent->addr > parent->size)
		ret = fail(-EINVAL, "it extends past the end of %s", name_of(owner, id));
	else
		ret = place_in(gmm, parent, key->flags, &place) ?: id_alloc_slot(&s);
	if (!ret) {
		s->place = place;
		*out = publish(gmm, s, parent, key, labels);
	}
	storage_put(parent);
	return ret;
}

int subrange_adopt(struct gmm *gmm, const struct adopt_key *key, struct storage_labels *labels,
		   gmm_id *out)
{
	int ret = adopt_from(gmm, gmm, key, labels, out);
	struct gmm *peer;

	if (ret <= 0)
		return ret;
	for_each_peer(peer, gmm) {
		ret = adopt_from(gmm, peer, key, labels, out);
		if (ret <= 0)
			break;
	}
	peers_put(peer);
	return ret;
}

gmm_id subrange_find(struct gmm *gmm, const void *addr)
{
	struct span *node;
	gmm_id id;

	pthread_mutex_lock(&gmm->observer_lock);
	node = span_find(gmm->subranges, NULL, (uintptr_t)addr, (uintptr_t)addr + 1);
	id = node ? load_relaxed(&container_of(node, struct storage, node)->live) : 0;
	pthread_mutex_unlock(&gmm->observer_lock);
	return id;
}

/*
 * Memory that the application has unmapped under a pool may have become another parent's, so the
 * address alone does not prove that it is the parent.
 */
void subrange_invalidate_all(struct gmm *gmm, const struct storage *parent)
{
	uint64_t start = (uintptr_t)parent->addr;
	struct span *node;

	span_for_each(node, gmm->subranges, start, start + parent->size) {
		struct storage *s = container_of(node, struct storage, node);

		if (s->parent_id == parent->id)
			storage_invalidate_locked(s, STALE_ORPHANED);
	}
}

gmm_id subrange_publish_mapped(struct gmm *gmm, struct storage *s, struct storage_labels *labels)
{
	gmm_id id;

	s->mapped->node = (struct span){ (uintptr_t)s->addr, (uintptr_t)s->addr + s->size };
	s->block = NULL;
	s->region = NULL;
	s->parent = NULL;
	store_relaxed(&s->version, 0);
	store_release(&gmm->has_mapped, true);

	pthread_mutex_lock(&gmm->observer_lock);
	id = s->mapped->id = storage_publish(gmm, s, labels);
	spin_lock(&s->lock);
	s->state |= STORAGE_LINKED;
	spin_unlock(&s->lock);
	span_insert(&gmm->mapped, &s->mapped->node);
	pthread_mutex_unlock(&gmm->observer_lock);
	call_trace_hook(storage_created, id);
	return id;
}

void subrange_unlink_mapped(struct storage *s)
{
	span_remove(&load_relaxed(&s->gmm)->mapped, &s->mapped->node);
}
