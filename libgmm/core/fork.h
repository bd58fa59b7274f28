/* SPDX-License-Identifier: MIT */
#ifndef CORE_FORK_H
#define CORE_FORK_H

#include <pthread.h>

/*
 * Defines the file's fork_prepare() and fork_parent(), for pthread_atfork(). They hold @mutex
 * across fork(), so that the child finds the data consistent. The child's handler must unlock it.
 */
#define DEFINE_FORK_LOCK(mutex)                 \
	static void fork_prepare(void)          \
	{                                       \
		pthread_mutex_lock(&(mutex));   \
	}                                       \
	static void fork_parent(void)           \
	{                                       \
		pthread_mutex_unlock(&(mutex)); \
	}

#endif /* CORE_FORK_H */
