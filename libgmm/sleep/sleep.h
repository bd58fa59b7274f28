/* SPDX-License-Identifier: MIT */
/*
 * A sleep cuts an arena's storages into *extents*, each of which is kept or discarded. A kept one
 * is in a backup or in the checkpoint. The extents outlive the wake, so that the next sleep can
 * compare digests. gmm_arena.sleep_lock guards all of this, and every function here needs it.
 *
 * Other code writes unseen, so versions cannot tell whether a backup is current or discarded memory
 * has been refilled. A kernel reads the memory instead; see device/scan.h. quiesce.c ends the
 * arena's uses first.
 */
#ifndef SLEEP_SLEEP_H
#define SLEEP_SLEEP_H

#include "device/scan.h"
#include "stream/unwritten.h"

struct entry;

/* Host memory that mirrors a range of the arena. */
struct sleep_backup {
	struct span span;
	char *memory;
	enum pinning pinning;
	bool requested; /* by gmm_arena_pin_backups() */
	bool used; /* only within sleep_trim_backups() */
};

struct extent {
	uint64_t start, end;
	gmm_id owner; /* the storage of the pool that it is in */
	char *name; /* of the tensor that it is all of, or NULL */
	uint32_t dtype; /* of that tensor */
	enum gmm_contents contents;
	uint64_t reach; /* these two are as in struct discarded */
	bool scratch;

	bool has_digest;
	uint64_t digest;
	struct sleep_backup *backup;
	bool saved; /* its backup holds its bytes */
	const struct entry *entry; /* instead of a backup */
};

/* In address order. */
typedef VEC(struct extent) extent_vec;

/* NOLINTBEGIN(bugprone-macro-parentheses): the first argument is the name being declared */
#define for_each_extent(extent, extents)            \
	for (struct extent *extent = (extents)->at; \
	     extent && extent < (extents)->at + (extents)->count; extent++)
/* NOLINTEND(bugprone-macro-parentheses) */

struct sleep_state {
	extent_vec extents; /* of the last sleep */
	struct span *backups;
	struct gmm_checkpoint *checkpoint; /* while it is asleep */
	struct list registrations;
	uint64_t backup_bytes, copied, in_checkpoint;
};

static inline struct scan_range extent_range(const struct extent *extent)
{
	return (struct scan_range){ (char *)(uintptr_t)extent->start, extent->end - extent->start };
}

/* sleep.c */

/* Checks the argument of a public call, takes sleep_lock and creates the state. */
int sleep_begin(struct gmm_arena *arena);
/* Drops the lock, and returns @ret. */
int sleep_end(struct gmm_arena *arena, int ret);
int sleep_check_awake(const struct gmm_arena *arena);

/* extents.c */

/* Finds the extents that are kept or discarded. The caller frees them, also on failure. */
int sleep_find_extents(struct gmm_arena *arena, const struct gmm_sleep_opts *opts,
		       extent_vec *extents);
void sleep_free_extents(extent_vec *extents);
/* Removes those whose storage has been freed, and those whose contents are GMM_UNUSED. */
void sleep_prune_extents(extent_vec *extents);

/* quiesce.c */

/* Waits until nothing uses an arena that has been marked asleep. */
int sleep_quiesce(struct gmm_arena *arena);

/* backup.c */

/* Sets the digests, and finds the backups that are still current. */
int sleep_compare(struct gmm_arena *arena, extent_vec *extents);
/* Gives a backup to each kept extent that has neither one nor an entry. */
int sleep_assign_backups(struct gmm_arena *arena, extent_vec *extents, bool requested);
/* Frees the backups that no extent of the state needs; and if @all, the requested ones too. */
void sleep_trim_backups(struct gmm_arena *arena, bool all);
/* Copies the state's extents to their backups unless they are saved, or else all back. */
int sleep_copy(struct gmm_arena *arena, bool restore);

/* reload.c */

/* Sets the entry of each unsaved extent that equals its tensor in the state's checkpoint. */
int sleep_match_checkpoint(struct gmm_arena *arena, extent_vec *extents);
/* Reads those of the state back, and verifies their digests. */
int sleep_reload(struct gmm_arena *arena);

/* registrations.c */

/* After a failure, some may be registered. */
int sleep_register_all(struct gmm_arena *arena);
void sleep_deregister_all(struct gmm_arena *arena);
void sleep_free_registrations(struct gmm_arena *arena);

#endif /* SLEEP_SLEEP_H */
