/* SPDX-License-Identifier: MIT */
/*
 * Waits for another process. That process may be stopped, so every wait has a timeout, and it polls
 * so that the progress callback can cancel it.
 */
#ifndef IO_BACKOFF_H
#define IO_BACKOFF_H

#include <libgmm/checkpoint.h>

struct backoff {
	unsigned int limit_ms;
	gmm_progress_fn fn; /* or NULL */
	void *arg;
	uint64_t done, total; /* for @fn */
	/* Sums the sleeps, since the clock also runs while this process is stopped. */
	unsigned int slept_ms;
};

/* Sleeps briefly. Returns 0, -ECANCELED, or -ETIMEDOUT without a message. */
int backoff_sleep(struct backoff *backoff);
/* Takes a lock with flock(). Fails as backoff_sleep() does, or if the mount has no locks. */
int backoff_flock(struct backoff *backoff, int fd, int how);

#endif /* IO_BACKOFF_H */
