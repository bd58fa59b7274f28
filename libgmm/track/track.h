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

int track_open(struct tracker *tracker);
void track_close(struct tracker *tracker);

/* Starts to track a range. Besides the public errnos, returns -ENOSPC if every slot is in use. */
int track_add(struct tracker *tracker, uint32_t flags, uint64_t addr, uint64_t size,
	      const char *label, uint64_t *handle, uint32_t *range_flags);
/* track_add() that pins the pages. */
#define track_range(tracker, ...) track_add(tracker, 0, __VA_ARGS__)
/* track_add() that does not pin them, and has no @range_flags. */
#define track_watch(tracker, ...) track_add(tracker, GMM_TRACK_WATCH, __VA_ARGS__, &(uint32_t){ 0 })
/* Returns an enum gmm_verdict, or a negative errno. */
int track_revalidate(struct tracker *tracker, uint64_t *handle);
void track_release(struct tracker *tracker, uint64_t handle);
void track_relabel(struct tracker *tracker, uint64_t handle, const char *label);

/*
 * Sleeps until a slot changes (true) or @stop_fd is readable (false). With @delay it first sleeps
 * briefly, so that a flood of harmless events cannot keep the caller busy.
 */
bool track_wait(struct tracker *tracker, int stop_fd, bool delay);

/*
 * Calls @changed for each slot that has changed since epoch *@seen, and advances *@seen. Returns
 * false if the ring has overflowed, in which case the caller must check every slot.
 */
bool track_changes(struct tracker *tracker, uint64_t *seen, void (*changed)(void *arg, size_t slot),
		   void *arg);

static inline uint64_t track_read_slot(const struct tracker *tracker, uint64_t handle)
{
	return load_acquire(&tracker->slots[GMM_SLOT_INDEX(handle)]);
}

/*
 * A handle that no range has and that is never valid, so checks take the slow path. It stands for
 * memory whose validity other code decides.
 */
#define TRACK_SLOW_PATH ((uint64_t)GMM_SLOT_SUSPECT)

/* Handle 0 stands for memory that is not tracked, which is assumed to be valid. */
static inline bool track_valid(const struct tracker *tracker, uint64_t handle)
{
	return !handle || (handle != TRACK_SLOW_PATH && track_read_slot(tracker, handle) == handle);
}

static inline bool track_stale(const struct tracker *tracker, uint64_t handle)
{
	return GMM_SLOT_STATE(track_read_slot(tracker, handle)) == GMM_SLOT_STALE;
}

/* Returns RLIMIT_MEMLOCK, or UINT64_MAX if that does not limit this process. */
uint64_t track_pin_limit(void);

#endif /* TRACK_TRACK_H */
