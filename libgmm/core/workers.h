/* SPDX-License-Identifier: MIT */
/* A thread pool for parallel loops. Its threads start when they are first needed. */
#ifndef CORE_WORKERS_H
#define CORE_WORKERS_H

#include <stddef.h>

struct workers;

/* @threads includes the calling thread. */
int workers_create(unsigned int threads, struct workers **out);
void workers_destroy(struct workers *workers);
unsigned int workers_count(const struct workers *workers);

/*
 * Calls @fn once for each index below @count, on the calling thread and any idle
 * workers. After a failure no further call starts, and the first failure is
 * returned with its message. Any number of threads may call this at once.
 */
int workers_run(struct workers *workers, size_t count, int (*fn)(void *arg, size_t index),
		void *arg);

#endif /* CORE_WORKERS_H */
