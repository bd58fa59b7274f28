// SPDX-License-Identifier: MIT
/*
 * Asynchronous saves at exit(). It waits for them, so that a program does not lose its last
 * checkpoint, and prints their failures, since no caller is left to return them to.
 *
 * exit() may come from a signal handler or a progress callback, whose thread holds a lock that a
 * save needs. So every wait has a limit, and a save that does not finish is printed as failed.
 */
#include <stdio.h>
#include <unistd.h>

#include "io/backoff.h"
#include "save/async.h"

#define STALL_MS 60000

/* Protects the next two. A signal handler's exit() can run other exit handlers during the wait. */
static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static struct list queues = { &queues, &queues };
static bool registered;

static atomic_bool exiting;

bool async_is_exiting(void)
{
	return exiting;
}

/* At exit the callback's argument may have been destroyed, or be in main()'s dead frame. */
static int forward_progress(void *arg, uint64_t done, uint64_t total)
{
	struct gmm_saving *async = arg;

	async->queue->progress_calls++;
	if (!async->progress)
		return 0;
	return with_lock(&async->queue->callback_lock,
			 exiting ? 0 : async->progress(async->progress_arg, done, total));
}

void async_guard_progress(struct gmm_saving *async)
{
	struct gmm_save_opts *opts = &async->save.opts;

	async->progress = opts->progress;
	async->progress_arg = opts->progress_arg;
	opts->progress = forward_progress;
	opts->progress_arg = async;
}

static void print_failure(const struct gmm_saving *async, const char *cause)
{
	char path[ERROR_MAX];

	gmm_escape(path, sizeof(path), async->path);
	dprintf(STDERR_FILENO, "libgmm: an asynchronous save failed: cannot save %s: %s\n", path,
		cause);
}

void async_print_failures(struct save_queue *queue)
{
	struct gmm_saving *async;

	list_for_each_entry(async, &queue->failed, link) {
		if (async_is_unreported(async))
			print_failure(async, async->error.text);
		async->reported = true;
	}
}

static bool lock_or_warn(pthread_mutex_t *mutex)
{
	if (lock_at_exit(mutex))
		return true;
	dprintf(STDERR_FILENO,
		"libgmm: exit() interrupted a call, so asynchronous saves may be lost\n");
	return false;
}

static void print_unfinished(struct save_queue *queue)
{
	struct gmm_saving *async;

	if (!lock_or_warn(&queue->lock))
		return;
	list_for_each_entry(async, &queue->pending, link) {
		if (!async->reported)
			print_failure(async,
				      "the process is exiting; call gmm_saving_wait() first");
		async->reported = true;
	}
	pthread_mutex_unlock(&queue->lock);
}

void async_exit_wait(struct save_queue *queue, uint64_t sequence)
{
	struct backoff backoff = { STALL_MS };
	uint64_t seen = 0;

	while (queue->done < sequence && !queue->stalled) {
		const uint64_t now = queue->done + queue->progress_calls;

		if (now != seen)
			backoff.slept_ms = 0;
		seen = now;
		if (backoff_sleep(&backoff))
			queue->stalled = true;
	}
	if (queue->done < sequence)
		print_unfinished(queue);
}

/* A save without a snapshot is not waited for: its tensors may have been destroyed by now. */
static void finish_queue(struct save_queue *queue)
{
	struct gmm_saving *async;
	uint64_t last = 0;

	if (lock_at_exit(&queue->callback_lock))
		pthread_mutex_unlock(&queue->callback_lock);
	else
		queue->stalled = true;
	if (!lock_or_warn(&queue->lock))
		return;
	async_print_failures(queue);
	list_for_each_entry(async, &queue->pending, link) {
		if (!async->save.background)
			break;
		last = async->sequence;
	}
	pthread_mutex_unlock(&queue->lock);
	async_exit_wait(queue, last);
	print_unfinished(queue);
}

static void finish_queues(void)
{
	struct save_queue *queue;

	exiting = true;
	if (!lock_or_warn(&lock))
		return;
	list_for_each_entry(queue, &queues, link)
		finish_queue(queue);
	pthread_mutex_unlock(&lock);
}

/* A destructor would run after the exit handlers of the CUDA driver, which a save may need. */
int async_exit_add(struct save_queue *queue)
{
	bool added;

	pthread_mutex_lock(&lock);
	added = registered = registered || !atexit(finish_queues);
	if (added && list_empty(&queue->link))
		list_add(&queue->link, &queues);
	pthread_mutex_unlock(&lock);
	return added ? 0 : no_memory();
}

void async_exit_remove(struct save_queue *queue)
{
	pthread_mutex_lock(&lock);
	list_del(&queue->link);
	pthread_mutex_unlock(&lock);
}

/* A forked child has none of the queues' threads. */
static void forget_queues(void)
{
	lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
	list_init(&queues);
	if (atomic_exchange(&exiting, false))
		registered = false;
}

static void __attribute__((constructor)) watch_forks(void)
{
	pthread_atfork(NULL, NULL, forget_queues);
}
