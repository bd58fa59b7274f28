// SPDX-License-Identifier: MIT
#include <signal.h>
#include <time.h>

#include "core/error.h"
#include "core/thread.h"

#define MIN_BACKOFF_NS 500
/* Several times what a pool's free lists take to reach a core that does not share a cache. */
#define MAX_BACKOFF_NS 128000

static uint64_t now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000ULL + now.tv_nsec;
}

/* The wait doubles for as long as a thread meets the next contention soon after its last. */
void thread_lock_after_backoff(struct spinlock *lock)
{
	static __thread uint64_t backoff, ended;
	const uint64_t start = now_ns();

	backoff = start - ended < 4 * backoff + 8 * MIN_BACKOFF_NS ?
			  min_u64(2 * backoff, MAX_BACKOFF_NS) :
			  MIN_BACKOFF_NS;
	while ((ended = now_ns()) - start < backoff)
		;
	spin_lock(lock);
}

int thread_start(pthread_t *thread, const char *name, void *(*fn)(void *), void *arg)
{
	sigset_t blocked, old;
	int err;

	/* A fault in a host kernel should still reach the application's handler. */
	sigfillset(&blocked);
	sigdelset(&blocked, SIGSEGV);
	sigdelset(&blocked, SIGBUS);
	sigdelset(&blocked, SIGFPE);
	sigdelset(&blocked, SIGILL);

	pthread_sigmask(SIG_SETMASK, &blocked, &old);
	err = pthread_create(thread, NULL, fn, arg);
	pthread_sigmask(SIG_SETMASK, &old, NULL);
	if (err) {
		errno = err;
		return fail(-ENOMEM, "cannot start a thread: %m");
	}
	pthread_setname_np(*thread, name);
	return 0;
}
