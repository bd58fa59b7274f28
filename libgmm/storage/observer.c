// SPDX-License-Identifier: MIT
#include "context/peers.h"
#include "storage/subrange.h"

bool storage_observe(struct storage *s, gmm_id id, struct observer *observer)
{
	bool alive;

	spin_lock(&s->lock);
	alive = load_relaxed(&s->live) == id;
	if (alive) {
		list_add(&observer->link,
			 observer->ops->is_user ? s->observers.prev : &s->observers);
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

void storage_user_detached(struct storage *s)
{
	struct observer *observer;

	if (!s)
		return;
	list_for_each_entry(observer, &s->observers, link) {
		if (observer->ops->is_user)
			break;
		if (observer->ops->user_detached)
			observer->ops->user_detached(observer);
	}
}

bool storage_has_users(const struct storage *s)
{
	const struct observer *observer;

	list_for_each_entry(observer, &s->observers, link)
		if (observer->ops->is_user)
			return true;
	return false;
}

void storage_invalidate_locked(struct storage *s, enum stale_reason reason)
{
	if (s->backing->unlink && load_relaxed(&s->live))
		s->backing->unlink(s);
	spin_lock(&s->lock);
	storage_mark_dead(s, reason);
	spin_unlock(&s->lock);

	while (!list_empty(&s->observers)) {
		struct observer *observer = list_first(&s->observers, struct observer, link);

		storage_unobserve(observer);
		observer->ops->notify(observer, s);
	}
}

void storage_invalidate(struct gmm *gmm, struct storage *s, enum stale_reason reason)
{
	struct gmm *peer;

	pthread_mutex_lock(&gmm->observer_lock);
	storage_invalidate_locked(s, reason);
	if (s->backing->owned && gmm->subranges)
		subrange_invalidate_all(gmm, s);
	pthread_mutex_unlock(&gmm->observer_lock);

	if (!s->backing->owned || !gmm->has_shared || !storage_is_shared(s))
		return;
	for_each_peer(peer, gmm) {
		pthread_mutex_lock(&peer->observer_lock);
		subrange_invalidate_all(peer, s);
		pthread_mutex_unlock(&peer->observer_lock);
	}
}

void storage_notify_locked(struct storage *s)
{
	struct observer *observer;

	list_for_each_entry(observer, &s->observers, link)
		observer->ops->notify(observer, s);
}

void storage_notify_renewal(struct gmm *gmm, struct storage *s, uint64_t handle)
{
	pthread_mutex_lock(&gmm->observer_lock);
	storage_notify_locked(s);
	store_release(storage_handle(s), handle);
	pthread_mutex_unlock(&gmm->observer_lock);
}
