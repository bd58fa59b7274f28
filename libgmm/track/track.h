/* SPDX-License-Identifier: MIT */
/* The client of gmm.ko. <linux/gmm.h> explains ranges, slots and handles. */
#ifndef TRACK_TRACK_H
#define TRACK_TRACK_H

#include <linux/gmm.h>

#include "core/util.h"

struct tracker {
	const _Atomic uint64_t *slots; /* NULL without the module */
	const _Atomic uint64_t *epoch;
	const _Atomic uint32_t *ring;
	void *table;
	struct gmm_ioc_info info;
	int fd;
};

int tracker_open(struct tracker *tracker);
void tracker_close(struct tracker *tracker);

/* Besides the public errnos, this gives -ENOSPC if every slot is in use. */
int track_range(struct tracker *tracker, uint64_t addr, uint64_t size, const char *label,
		uint64_t *handle, uint32_t *range_flags);
/* As track_range(), without a pin. */
int track_watch(struct tracker *tracker, uint64_t addr, uint64_t size, const char *label,
		uint64_t *handle);
/* Returns an enum gmm_verdict, or a negative errno. */
int track_revalidate(struct tracker *tracker, uint64_t *handle);
void track_release(struct tracker *tracker, uint64_t handle);
void track_relabel(struct tracker *tracker, uint64_t handle, const char *label);

/*
 * Sleeps until a slot changes, and returns true, or until @stop_fd is readable.
 * A @nap first keeps a storm of harmless events from occupying the caller.
 */
bool track_wait(struct tracker *tracker, int stop_fd, bool nap);

/*
 * Calls @changed for each slot that has changed since epoch *@seen, and moves
 * that on. Returns false if some were missed, so every slot must be looked at.
 */
bool track_changes(struct tracker *tracker, uint64_t *seen, void (*changed)(void *arg, size_t slot),
		   void *arg);

static inline uint64_t track_word(const struct tracker *tracker, uint64_t handle)
{
	return load_acquire(&tracker->slots[GMM_SLOT_INDEX(handle)]);
}

/* No range has this handle, and it is never valid: it stands for memory that others vouch for. */
#define TRACK_ASK ((uint64_t)GMM_SLOT_SUSPECT)

/* Handle 0 stands for memory that is not tracked, and so is taken on trust. */
static inline bool track_valid(const struct tracker *tracker, uint64_t handle)
{
	return !handle || (handle != TRACK_ASK && track_word(tracker, handle) == handle);
}

static inline bool track_stale(const struct tracker *tracker, uint64_t handle)
{
	return GMM_SLOT_STATE(track_word(tracker, handle)) == GMM_SLOT_STALE;
}

#endif /* TRACK_TRACK_H */
