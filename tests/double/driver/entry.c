// SPDX-License-Identifier: GPL-2.0
/* The checks that all entry points share, initialisation, and the counters. */
#include <stdlib.h>

#include "driver.h"

pthread_mutex_t driver_lock = PTHREAD_MUTEX_INITIALIZER;
struct cuda_double_stats counters;
CUresult sticky_error;
_Thread_local bool on_callback_thread;

static bool initialized;
static bool exiting;
static bool forked;

/* A forked child skips the lock: it may have inherited it held, and changes nothing under it. */
void entry_lock(void)
{
	if (!forked)
		pthread_mutex_lock(&driver_lock);
}

void entry_unlock(void)
{
	if (!forked)
		pthread_mutex_unlock(&driver_lock);
}

static CUresult check_needs(enum needs needs)
{
	if (on_callback_thread)
		return CUDA_ERROR_NOT_PERMITTED;
	if (needs >= NEED_INIT && exiting)
		return CUDA_ERROR_DEINITIALIZED;
	if (needs >= NEED_INIT && !initialized)
		return CUDA_ERROR_NOT_INITIALIZED;
	if (needs >= NEED_NO_FAULT && sticky_error)
		return sticky_error;
	return needs >= NEED_CONTEXT ? context_check(context_current()) : CUDA_SUCCESS;
}

/* Returns with the lock held, whatever the result. */
CUresult entry_begin(const char *symbol, enum needs needs)
{
	config_read();
	entry_lock();
	counters.calls++;
	return inject_nth(symbol) ?: check_needs(needs) ?: inject_named(symbol);
}

CUresult entry_end(const char *symbol, CUresult result)
{
	if (!result)
		inject_count_success(symbol);
	entry_unlock();
	return result;
}

static void after_fork(void)
{
	forked = true;
	initialized = false;
}

/* The client's destructors, and exit handlers registered before its cuInit(), run after this. */
static void at_exit(void)
{
	entry_lock();
	exiting = !forked;
	entry_unlock();
}

static CUresult init(unsigned int flags)
{
	const char *forced = getenv("CUDA_DOUBLE_INIT");
	CUresult result = forced ? (CUresult)strtol(forced, NULL, 0) : CUDA_SUCCESS;

	if (forked)
		return CUDA_ERROR_NOT_INITIALIZED;
	if (flags)
		return CUDA_ERROR_INVALID_VALUE;
	if (result)
		return result;
	if (exiting)
		return CUDA_ERROR_DEINITIALIZED;
	if (!config.devices)
		return CUDA_ERROR_NO_DEVICE;
	if (!initialized && (pthread_atfork(NULL, NULL, after_fork) || atexit(at_exit)))
		return CUDA_ERROR_OUT_OF_MEMORY;
	initialized = true;
	return CUDA_SUCCESS;
}

CUresult cuInit(unsigned int Flags)
{
	return CALL(NEED_NOTHING, init(Flags));
}

void cuda_double_stats(struct cuda_double_stats *stats)
{
	entry_lock();
	*stats = counters;
	entry_unlock();
}
