/* SPDX-License-Identifier: MIT */
/*
 * Waits for another process. That may be stopped, so a wait has a time limit, and it polls so that
 * the caller's progress callback can cancel it.
 */
#ifndef IO_BACKOFF_H
#define IO_BACKOFF_H

#include <libgmm/checkpoint.h>

struct backoff {
	unsigned int limit_ms;
	gmm_progress_fn fn; /* or NULL */
	void *arg;
	uint64_t done, total; /* for @fn */
	/* Counts sleeps and not the clock, which also runs while this process is stopped. */
	unsigned int slept_ms;
};

/* Sleeps briefly. Returns 0, -ECANCELED, or -ETIMEDOUT without a message. */
int backoff_sleep(struct backoff *backoff);
/* flock(). Fails as backoff_sleep() does, or with another errno if the mount has no locks. */
int backoff_flock(struct backoff *backoff, int fd, int how);

#endif /* IO_BACKOFF_H */
