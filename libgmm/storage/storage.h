/* SPDX-License-Identifier: MIT */
/*
 * A storage is alive from its allocation or adoption until it is freed or found stale. Its memory
 * is reference counted by holds: one until gmm_free(), and one for each call or piece of queued
 * work that uses it. Only a live storage can be held again. Dropping the last hold releases the
 * memory and the slot.
 *
 * The struct is a slot of the id table and is never deallocated, so any id can be looked up at any
 * time. While it is held, its address, size, place and backing do not change.
 *
 * An id is 24 bits of slot and 40 of generation. struct backing_ops is implemented for pool blocks,
 * mapped files, device entries, sub-ranges and regions.
 */
#ifndef STORAGE_STORAGE_H
#define STORAGE_STORAGE_H

#include "storage/observer.h"

struct fence;

/* What depends on where a storage's memory comes from. All but @release take a held storage. */
struct backing_ops {
	/* Releases the memory and the slot, after the last hold. */
	void (*release)(struct storage *s);
	/*
	 * Checks that the memory is still in place, and updates *@handle, which starts as the value
	 * of storage_handle(). Returns an enum stale_reason or a negative errno.
	 */
	int (*revalidate)(struct storage *s, uint64_t *handle);
	uint64_t (*version)(struct storage *s);
	/* Increments the version, for every id of the same memory. */
	void (*written)(struct storage *s);
	enum memory_kind (*memory)(struct storage *s);
	/* Returns whether another context may have an id for the memory. */
	bool (*is_shared)(struct storage *s);
	enum gmm_guarantee (*guarantee)(struct storage *s);
	/* Optional. Called under gmm.observer_lock, when a STORAGE_LINKED one stops being alive. */
	void (*unlink)(struct storage *s);
	/* Optional. Releases the memory of one that gmm_close() finds still held. */
	void (*close)(struct storage *s);
	/* The memory is gmm's own: it can have sub-ranges, and gmm_free() waits for nothing. */
	bool owned;
};

/* The other backings are in subrange.c, adopt/region.c, load/map.c and shared/device_entry.c. */
extern const struct backing_ops storage_owned_ops;

/* Copies of the caller's label and origin. */
struct storage_labels {
	char *label, *origin;
};

enum {
	STORAGE_FREED = 1 << 0,
	STORAGE_LINKED = 1 << 1, /* it has, or has had, a parent, a sub-range or an observer */
	STORAGE_LABELED = 1 << 2, /* its labels are not empty */
	STORAGE_CACHED = 1 << 3, /* it is a region's cached slot; see adopt/regcache.h */
	STORAGE_IDLE = 1 << 4, /* it is a cached slot that nothing holds */
	STORAGE_DECLARED = 1 << 5, /* it has uses; see stream/use.h */
	STORAGE_TOUCHED = 1 << 6, /* work that gmm cannot see writes it */
	STORAGE_SHARED = 1 << 7, /* it has, or has had, a sub-range in another context */
};

/* A check, a cached adoption and its free touch only the first cache line. */
struct storage {
	/* Read without the lock. @live is the id while it is alive, else 0. */
	_Atomic gmm_id live;
	struct gmm *_Atomic gmm;
	_Atomic uint64_t handle; /* its region's or segment's, when last checked; or 0 */

	char *addr;
	size_t size;
	uint8_t adopt_flags;

	struct spinlock lock; /* guards stores to @live, and all down to @observers */
	uint8_t state; /* STORAGE_* */
	uint8_t stale; /* enum stale_reason */
	uint32_t holds;
	gmm_id id; /* the slot's latest, alive or not */
	uint64_t used_at; /* when it became idle */

	struct storage_labels labels; /* kept after it dies, for error messages */
	struct list observers; /* changed only under gmm.observer_lock as well */

	uint32_t index; /* in the id table */
	enum gmm_place place;
	union {
		_Atomic uint64_t version; /* if it is owned */
		/* The handle of another context's parent, if @handle is TRACK_SLOW_PATH. */
		_Atomic uint64_t parent_handle;
	};

	const struct backing_ops *backing;
	/* The backing's object, if it is in a pool, adopted, or a sub-range. At most one is set. */
	struct block *block;
	struct region *region;
	struct storage *parent;

	union {
		gmm_id parent_id;
		struct use *uses; /* under the lock; a parent has those of its sub-ranges */
	};
	union {
		struct list link; /* among its region's users, or the free slots */
		struct span node; /* in gmm.subranges */
		struct mapped_range *mapped; /* if it maps a file or a device entry */
	};
} __attribute__((aligned(CACHE_LINE)));

_Static_assert(offsetof(struct storage, labels) <= CACHE_LINE, "the hit path needs one line");

int storage_labels_init(struct storage_labels *labels, const char *label, const char *origin);

static inline bool storage_labels_empty(const struct storage_labels *labels)
{
	return !labels->label && !labels->origin;
}

static inline void storage_labels_release(struct storage_labels *labels)
{
	if (storage_labels_empty(labels))
		return;
	free(labels->label);
	free(labels->origin);
}

/*
 * Makes a filled-in slot alive, and returns its new id. Swaps @labels with the slot's previous
 * ones, which the caller releases.
 */
gmm_id storage_publish(struct gmm *gmm, struct storage *s, struct storage_labels *labels);
/* Like storage_publish(), for a slot that keeps its context. Caller holds the slot's lock. */
gmm_id storage_assign_id(struct storage *s, struct storage_labels *labels);

/* Caller holds the storage's lock. If it is dead already, the first reason is kept. */
static inline void storage_mark_dead(struct storage *s, enum stale_reason reason)
{
	if (!load_relaxed(&s->live))
		return;
	store_release(&s->live, 0);
	s->stale = reason;
}

/* The out-of-line part of storage_make_idle(). */
bool storage_set_idle(struct gmm *gmm, struct storage *s);

/*
 * Leaves a dead slot that nothing holds to the registration cache. Returns false if it must be
 * released instead. Caller holds the slot's lock.
 */
static inline bool storage_make_idle(struct gmm *gmm, struct storage *s)
{
	return (s->state & STORAGE_CACHED) && storage_set_idle(gmm, s);
}

/* Holds a storage that passes gmm_check(), and its parent if it has one. */
int storage_get(struct gmm *gmm, gmm_id id, struct storage **out);
void storage_put(struct storage *s);
/* Adds a hold on a storage that is held and has no parent, alive or not. */
void storage_hold(struct storage *s);
/* Holds @s alone, if it is alive as @id. @gmm is NULL if the id may be any context's. */
bool storage_try_hold(struct gmm *gmm, struct storage *s, gmm_id id);
/* Drops a hold on @s alone. */
void storage_unhold(struct storage *s);
/* Returns whether it has any hold besides the caller's. */
bool storage_in_use(struct storage *s);

/* Returns whether @fence now protects @s in place of a hold. See stream/submission.h. */
bool storage_set_fence(struct storage *s, struct fence fence);
struct fence storage_fence(struct storage *s);

/* Returns the storage that owns the memory: a sub-range's parent, or else @s. */
static inline struct storage *storage_owner(struct storage *s)
{
	return s->parent ? s->parent : s;
}

/* Returns whether storage_owner() has this STORAGE_* flag. Takes its lock. */
bool storage_owner_has(struct storage *s, uint8_t flag);

/* Operations that owned backings and their sub-ranges have in common. */
uint64_t storage_owner_version(struct storage *s);
void storage_owner_written(struct storage *s);
bool storage_owner_is_shared(struct storage *s);

/* Returns where a held storage keeps the handle that changes when its registration is renewed. */
static inline _Atomic uint64_t *storage_handle(struct storage *s)
{
	return s->parent && load_relaxed(&s->handle) == TRACK_SLOW_PATH ? &s->parent_handle :
									  &s->handle;
}

static inline bool storages_overlap(const struct storage *a, const struct storage *b)
{
	return a == b || ((uintptr_t)a->addr < (uintptr_t)b->addr + b->size &&
			  (uintptr_t)b->addr < (uintptr_t)a->addr + a->size);
}

static inline uint64_t storage_version(struct storage *s)
{
	return s->backing->version(s);
}

static inline void storage_written(struct storage *s)
{
	s->backing->written(s);
}

static inline enum memory_kind storage_memory(struct storage *s)
{
	return s->backing->memory(s);
}

static inline bool storage_is_shared(struct storage *s)
{
	return s->backing->is_shared(s);
}

/* Finds the place of a live storage, or of scratch. */
int id_place(struct gmm *gmm, gmm_id id, enum gmm_place *place);

/* Checks that a held storage's memory is still in place, whether or not its id is alive. */
int storage_verify(struct storage *s);
int storage_check_range(struct storage *s, uint64_t offset, uint64_t extent);
/* Whether it, or the storage that it is in, is read-only. It is held. */
bool storage_is_readonly(struct storage *s);
int storage_check_writable(struct storage *s);
/* Records a write by work that gmm cannot see. */
void storage_touch(struct storage *s);

#define STORAGE_TEXT_MAX 512
/* Formats the id, with its label and origin if they are still known. */
const char *storage_format_name(struct gmm *gmm, gmm_id id, char buf[STORAGE_TEXT_MAX]);
/* Formats that name, followed by why the id is not valid in @gmm. */
const char *storage_format_state(struct gmm *gmm, gmm_id id, char buf[STORAGE_TEXT_MAX]);
#define name_of(gmm, id) storage_format_name(gmm, id, (char[STORAGE_TEXT_MAX]){})
#define storage_describe(gmm, id) storage_format_state(gmm, id, (char[STORAGE_TEXT_MAX]){})

/* Returns whether another context has the id, and has not freed it. */
bool id_is_foreign(const struct gmm *gmm, gmm_id id);
/* Fails for an id that is not alive in @gmm. */
#define fail_stale(gmm, id) \
	fail(id_is_foreign(gmm, id) ? -EXDEV : -ESTALE, "%s", storage_describe(gmm, id))

#endif /* STORAGE_STORAGE_H */
