/* SPDX-License-Identifier: MIT */
/* The queue of asynchronous saves, for async.c and async_exit.c. */
#ifndef SAVE_ASYNC_H
#define SAVE_ASYNC_H

#include "pool/pool.h"
#include "save/save.h"

struct save_queue {
	struct context_child child;
	struct list link; /* in async_exit.c's list */
	struct gmm *gmm;
	pthread_t thread;

	pthread_mutex_t callback_lock; /* held during a progress callback */
	_Atomic uint64_t progress_calls;
	atomic_bool stalled; /* exit() has given up on it */

	/* Protects the rest, and each save's @link, @sequence, @awaited and @reported. */
	pthread_mutex_t lock;
	pthread_cond_t changed; /* for the queue's thread alone */
	struct list waiters;
	struct list pending; /* the first may be running */
	struct list succeeded, failed; /* finished, and not yet waited for */
	_Atomic uint64_t queued, done; /* how many have been queued, and have finished */
	uint64_t snapshot_bytes;
	bool stopping;
};

struct gmm_saving {
	struct list link;
	struct save_queue *queue;
	uint64_t sequence; /* its sequence number, from 1 */
	struct save save;
	gmm_progress_fn progress; /* the caller's; see async_guard_progress() */
	void *progress_arg;
	struct gmm_tensor *tensors; /* a copy, for the plan's shapes */
	char *path; /* absolute, since the process may change directory meanwhile */
	char *canonical;
	struct block *snapshot;
	uint64_t reserved; /* its part of the queue's @snapshot_bytes */
	struct saved_error error;
	bool awaited; /* a thread is in gmm_saving_wait() for it */
	bool reported; /* its error has been printed, or returned by a later save */
};

/* A caller that cancelled a save already knows. */
static inline bool async_is_unreported(const struct gmm_saving *async)
{
	return async->error.err && async->error.err != -ECANCELED && !async->reported;
}

/* Makes exit() wait for @queue, until async_exit_remove(). It may be repeated. */
int async_exit_add(struct save_queue *queue);
void async_exit_remove(struct save_queue *queue);
/* Whether exit() has begun to wait. From then on a save must block, and print its own failure. */
bool async_is_exiting(void);
/* Waits for the saves up to @sequence until they stall, and then prints those that remain. */
void async_exit_wait(struct save_queue *queue, uint64_t sequence);
/* Wraps the save's progress callback, to detect a stall, and to skip it once exit() has begun. */
void async_guard_progress(struct gmm_saving *async);
/* Prints the failures that are unreported. Caller holds @queue->lock. */
void async_print_failures(struct save_queue *queue);

#endif /* SAVE_ASYNC_H */
