/* SPDX-License-Identifier: MIT */
/*
 * Observers tell upper layers that a storage has been invalidated. gmm.observer_lock is held
 * across both the invalidation and the callbacks, so whoever holds it sees them as one step.
 */
#ifndef STORAGE_OBSERVER_H
#define STORAGE_OBSERVER_H

#include "context/context.h"

struct observer;
struct storage;

struct observer_ops {
	/*
	 * Called after the observer has been detached from a dead storage. Also called, while it
	 * stays attached, when a live storage's registration must be renewed or its arena sleeps.
	 */
	void (*notify)(struct observer *observer, struct storage *storage);
	/*
	 * Whether the observer uses the storage, so that a cache should not evict it. A weight has
	 * one user for each graph, so users come last in the list, and have no @user_detached.
	 */
	bool is_user;
	/* Optional. Called by storage_user_detached(). */
	void (*user_detached)(struct observer *observer);
};

struct observer {
	struct list link;
	struct storage *storage; /* NULL while detached */
	const struct observer_ops *ops;
};

/* Invalidates a held storage and its sub-ranges in every context. */
void storage_invalidate(struct gmm *gmm, struct storage *s, enum stale_reason reason);
/* Notifies the observers of a held storage, then stores its new @handle. */
void storage_notify_renewal(struct gmm *gmm, struct storage *s, uint64_t handle);

/* Notifies the observers of a live storage, which stay attached. Caller holds gmm.observer_lock. */
void storage_notify_locked(struct storage *s);

/* For all of the following, the caller holds gmm.observer_lock. */

/* Attaches @observer. Returns false if the storage is dead. */
bool storage_observe(struct storage *s, gmm_id id, struct observer *observer);
void storage_unobserve(struct observer *observer);
/* Tells the other observers of @s, which may be NULL. Whoever detaches a user calls this last. */
void storage_user_detached(struct storage *s);
bool storage_has_users(const struct storage *s);
/* Invalidates @s alone. Caller keeps it held, since an observer may drop holds. */
void storage_invalidate_locked(struct storage *s, enum stale_reason reason);

#endif /* STORAGE_OBSERVER_H */
