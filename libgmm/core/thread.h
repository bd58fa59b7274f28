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

static inline void spin_unlock(struct spinlock *lock)
{
	store_release(&lock->held, false);
}

/* Evaluates @expr with @mutex held, and returns its value. */
#define with_lock(mutex, expr)                                             \
	({                                                                 \
		pthread_mutex_t *mutex_ = (mutex);                         \
		__auto_type value_ = (pthread_mutex_lock(mutex_), (expr)); \
                                                                           \
		pthread_mutex_unlock(mutex_);                              \
		value_;                                                    \
	})

/* Starts a thread with all asynchronous signals blocked. */
int thread_start(pthread_t *thread, const char *name, void *(*fn)(void *), void *arg);

#endif /* CORE_THREAD_H */
