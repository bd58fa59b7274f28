/* SPDX-License-Identifier: MIT */
#ifndef CORE_THREAD_H
#define CORE_THREAD_H

#include <pthread.h>
#include <sched.h>

#include "core/util.h"

/* For very short critical sections: half the atomic operations of a mutex. Zero is unlocked. */
struct spinlock {
	atomic_bool held;
};

static inline void spin_lock(struct spinlock *lock)
{
	while (unlikely(atomic_exchange_explicit(&lock->held, true, memory_order_acquire)))
		for (unsigned int spins = 0; load_relaxed(&lock->held); spins++)
			if (spins > 100)
				sched_yield();
}

/*
 * For a lock whose holder touches many cache lines, and which threads may take in a tight loop. A
 * waiter backs off exponentially, so that the lines do not move with every acquisition.
 */
void thread_lock_after_backoff(struct spinlock *lock);

static inline void spin_lock_backoff(struct spinlock *lock)
{
	if (unlikely(atomic_exchange_explicit(&lock->held, true, memory_order_acquire)))
		thread_lock_after_backoff(lock);
}

static inline void spin_unlock(struct spinlock *lock)
{
	store_release(&lock->held, false);
}

#define lock_any(p) _Generic(p, struct spinlock * : spin_lock, default : pthread_mutex_lock)(p)
#define unlock_any(p) \
	_Generic(p, struct spinlock * : spin_unlock, default : pthread_mutex_unlock)(p)

/* Evaluates @expr with @lock held, and returns its value. @lock points to a mutex or a spinlock. */
#define with_lock(lock, expr)                                   \
	({                                                      \
		__auto_type lock_ = (lock);                     \
		__auto_type value_ = (lock_any(lock_), (expr)); \
                                                                \
		unlock_any(lock_);                              \
		value_;                                         \
	})

/*
 * Takes @lock in an exit handler, or returns false after a second: a callback or a signal handler
 * may have called exit() while its thread held the lock.
 */
static inline bool lock_at_exit(pthread_mutex_t *lock)
{
	struct timespec deadline;

	clock_gettime(CLOCK_REALTIME, &deadline);
	deadline.tv_sec++;
	return !pthread_mutex_timedlock(lock, &deadline);
}

/* Starts a thread with all asynchronous signals blocked. */
int thread_start(pthread_t *thread, const char *name, void *(*fn)(void *), void *arg);

#endif /* CORE_THREAD_H */
