/* SPDX-License-Identifier: MIT */
#ifndef IO_THREADS_H
#define IO_THREADS_H

#include "core/util.h"
#include "core/workers.h"

/*
 * As workers_run(), but with a thread for each index, even if @workers has fewer. Calls that mostly
 * wait for a disk need more threads than there are CPUs.
 */
static inline int io_run_threads(struct workers *workers, size_t count,
				 int (*fn)(void *arg, size_t index), void *arg)
{
	struct workers *own = NULL;
	int ret = count > workers_count(workers) ? workers_create(count, &own) : 0;

	if (!ret)
		ret = workers_run(own ?: workers, count, fn, arg);
	workers_destroy(own);
	return ret;
}

/* As workers_run(), with up to @depth threads of its own, for calls that wait for a network. */
static inline int io_run_requests(size_t depth, size_t count, int (*fn)(void *arg, size_t index),
				  void *arg)
{
	struct workers *own;
	int ret = workers_create(max_u64(min_u64(depth, count), 1), &own);

	if (ret)
		return ret;
	ret = workers_run(own, count, fn, arg);
	workers_destroy(own);
	return ret;
}

#endif /* IO_THREADS_H */
