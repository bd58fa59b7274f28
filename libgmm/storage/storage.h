/* SPDX-License-Identifier: MIT */
/*
 * A storage is *alive* from its allocation or adoption until it is freed or
 * found stale. Its memory is *held*: once until gmm_free(), and once by each
 * call or piece of queued work that uses it. Only a live storage can be held
 * again. The last hold releases the memory and the slot.
 *
 * The struct is a slot of the id table and is never deallocated, so any id can
 * be looked up at any time. While it is held, its description does not change.
 */
#ifndef STORAGE_STORAGE_H
#define STORAGE_STORAGE_H

#include "context/context.h"

enum fate {
	FATE_ALIVE,
	FATE_FREED = GMM_FATE_FREED,
	STALE_UNMAPPED = GMM_FATE_UNMAPPED,
	STALE_REPLACED = GMM_FATE_REPLACED,
	STALE_DISTURBED = GMM_FATE_DISTURBED,
	STALE_RELEASED = GMM_FATE_RELEASED,
	STALE_ORPHANED = GMM_FATE_ORPHANED,
};

struct fence;
struct observer;
struct storage;

struct observer_ops {
	void (*notify)(struct observer *observer, struct storage *storage);
	/*
	 * Whether it uses the storage, so that a cache should not evict that. A weight has
	 * one such for each graph, so they come last in the list, and have no @let_go.
	 */
	bool keeps;
	/* If set, called by storage_let_go(). */
	void (*let_go)(struct observer *observer);
};

/*
 * How upper layers learn of a death. gmm.observer_lock is held across both the
 * death and the calls, so whoever holds it sees the two as one.
 *
 * A live storage notifies too, if its registration must be renewed. The
 * observer is detached before it is told of a death.
 */
struct observer {
	struct list link;
	struct storage *storage; /* NULL while detached */
	const struct observer_ops *ops;
};

/* Copies of a caller's label and origin. */
struct notes {
	char *label, *origin;
};

enum {
	STORAGE_FREED = 1 << 0,
	STORAGE_LINKED = 1 << 1, /* it has, or has had, a parent, a child or an observer */
	STORAGE_LABELED = 1 << 2, /* its notes are not empty */
	STORAGE_CACHED = 1 << 3, /* see cache.h */
	STORAGE_IDLE = 1 << 4,
	STORAGE_DECLARED = 1 << 5, /* it has uses */
	STORAGE_TOUCHED = 1 << 6, /* work that gmm cannot see writes it */
	STORAGE_SHARED = 1 << 7, /* it has, or has had, a child in another context */
};

/* The first cache line is all that a check, a cached adoption or its free touches. */
struct storage {
	/* Read without the lock. @live is the id while it is alive, else 0. */
	_Atomic gmm_id live;
	struct gmm *_Atomic gmm;
	_Atomic uint64_t handle; /* its region's or segment's, as it last saw it; or 0 */

	char *addr;
	size_t size;
	uint8_t adopt_flags;

	struct spinlock lock; /* guards stores to @live, and all down to @observers */
	uint8_t state; /* STORAGE_* */
	uint8_t fate;
	uint32_t holds;
	gmm_id id; /* the latest tenant's, alive or not */
	uint64_t used_at; /* when it was parked */

	struct notes labels; /* kept after death, for errors to quote */
	struct list observers; /* changed only under gmm.observer_lock as well */

	uint32_t index; /* in the id table */
	enum gmm_place place;
	union {
		_Atomic uint64_t version; /* if it is owned */
		/* A child's @handle in another context's tracker. @handle is then TRACK_ASK. */
		_Atomic uint64_t parent_handle;
	};

	/* Exactly one is set: it is owned, adopted, or adopted inside owned storage. */
	struct block *block;
	struct region *region;
	struct storage *parent;

	union {
		gmm_id parent_id;
		struct use *uses; /* under the lock; a parent has those of its adoptions */
	};
	union {
		struct list link; /* among its region's users, or the free slots */
		struct span node; /* in gmm.children */
	};
} __attribute__((aligned(CACHE_LINE)));

_Static_assert(offsetof(struct storage, labels) <= CACHE_LINE, "the hit path needs one line");

int storage_labels_init(struct notes *labels, const char *label, const char *origin);

static inline bool storage_labels_empty(const struct notes *labels)
{
	return !labels->label && !labels->origin;
}

static inline void notes_release(struct notes *labels)
{
	if (storage_labels_empty(labels))
		return;
	free(labels->label);
	free(labels->origin);
}

/*
 * These bring a slot whose description is set to life, and return its id. They
 * swap @notes with the last tenant's, which the caller releases. The second runs
 * under the slot's lock.
 */
gmm_id storage_publish(struct gmm *gmm, struct storage *s, struct notes *labels);
gmm_id storage_assign_id(struct storage *s, struct notes *labels);

static inline int check_place(uint32_t place)
{
	if (place != GMM_HOST && place != GMM_DEVICE)
		return fail(-EINVAL, "%u is no place; choose GMM_HOST or GMM_DEVICE", place);
	return 0;
}

/* Holds a storage that passes gmm_check(). */
int storage_get(struct gmm *gmm, gmm_id id, struct storage **out);
void storage_put(struct storage *s);
/* Holds once more a storage that is held and has no parent, alive or not. */
void storage_hold(struct storage *s);
/* Whether it has any hold besides the caller's one. */
bool storage_in_use(struct storage *s);

/* Whether @fence now stands in for a hold on @s. See flight.h. */
bool storage_set_fence(struct storage *s, struct fence fence);
struct fence storage_fence(struct storage *s);

/* The storage whose memory it is. */
static inline struct storage *storage_owner(struct storage *s)
{
	return s->parent ? s->parent : s;
}

/* Where a held storage keeps the handle that changes when its registration is renewed. */
static inline _Atomic uint64_t *storage_handle(struct storage *s)
{
	return s->parent && load_relaxed(&s->handle) == TRACK_ASK ? &s->parent_handle : &s->handle;
}

/* Whether another context may have an id for the memory of a held storage. */
bool storage_is_shared(struct storage *s);

static inline bool storages_overlap(const struct storage *a, const struct storage *b)
{
	return a == b || ((uintptr_t)a->addr < (uintptr_t)b->addr + b->size &&
			  (uintptr_t)b->addr < (uintptr_t)a->addr + a->size);
}

/* Of a live storage, or of scratch. */
int id_place(struct gmm *gmm, gmm_id id, enum gmm_place *place);

/* Has a held storage's memory stayed in place, whatever has become of its id? */
int storage_verify(struct storage *s);
int storage_check_range(struct storage *s, uint64_t offset, uint64_t extent);
int storage_check_writable(struct storage *s);
void storage_written(struct storage *s);
uint64_t storage_version(struct storage *s);
void storage_touch(struct storage *s);
bool storage_touched(struct storage *s);
enum memory_kind storage_memory(const struct storage *s);

/* The caller holds gmm.observer_lock. The first is false if the storage is dead. */
bool storage_observe(struct storage *s, gmm_id id, struct observer *observer);
void storage_unobserve(struct observer *observer);
/* Whoever has detached an observer that keeps @s, which may be NULL, calls this last. */
void storage_let_go(struct storage *s);
bool storage_is_kept(const struct storage *s);
void storage_invalidate_locked(struct storage *s, enum fate fate);

/* The id, with its label and origin if they are still known, and why it died if it has. */
#define STORY_MAX 512
const char *storage_name(struct gmm *gmm, gmm_id id, char buf[STORY_MAX]);
const char *storage_story(struct gmm *gmm, gmm_id id, char buf[STORY_MAX]);
#define name_of(gmm, id) storage_name(gmm, id, (char[STORY_MAX]){})
#define story_of(gmm, id) storage_story(gmm, id, (char[STORY_MAX]){})

/* Whether another context has the id, and has not freed it. */
bool id_is_foreign(const struct gmm *gmm, gmm_id id);
/* For an id that is not alive in @gmm. */
#define fail_stale(gmm, id) fail(id_is_foreign(gmm, id) ? -EXDEV : -ESTALE, "%s", story_of(gmm, id))

#endif /* STORAGE_STORAGE_H */
