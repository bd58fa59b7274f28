// SPDX-License-Identifier: GPL-2.0
/* The checks that all entry points share, initialisation, and the control interface. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"

struct failure {
	struct failure *next;
	char *name;
	unsigned int skip;
	CUresult result;
};

pthread_mutex_t driver_lock = PTHREAD_MUTEX_INITIALIZER;
struct cuda_double_stats counters;
CUresult sticky_error;
_Thread_local bool on_callback_thread;

static struct failure *failures;
static struct {
	uint64_t call; /* the value of counters.calls at which to fail */
	CUresult result;
	const char *hit;
} nth;
static bool initialized;
static bool exiting;
static bool forked;

void die(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	fputs("CUDA double: ", stderr);
	vfprintf(stderr, format, args);
	fputc('\n', stderr);
	va_end(args);
	abort();
}

void *xcalloc(size_t size)
{
	void *memory = calloc(1, size);

	if (!memory)
		die("out of memory");
	return memory;
}

char *xstrdup(const char *string)
{
	size_t size = strlen(string) + 1;

	return memcpy(xcalloc(size), string, size);
}

/* Makes room for one more in an array of @count elements. */
void *xgrow(void *array, size_t count, size_t size)
{
	if (count & (count - 1))
		return array;
	array = reallocarray(array, count ? 2 * count : 1, size);
	if (!array)
		die("out of memory");
	return array;
}

/* A forked child may inherit the lock held, and changes nothing that needs it. */
static void lock(void)
{
	if (!forked)
		pthread_mutex_lock(&driver_lock);
}

static void unlock(void)
{
	if (!forked)
		pthread_mutex_unlock(&driver_lock);
}

/* @symbol is a base name, with or without a suffix such as "_v2". */
static struct failure *failure_find(const char *symbol)
{
	size_t length = strcspn(symbol, "_");

	for (struct failure *failure = failures; failure; failure = failure->next)
		if (!strncmp(failure->name, symbol, length) && !failure->name[length])
			return failure;
	return NULL;
}

static CUresult failure_take(const char *symbol)
{
	struct failure *failure = failure_find(symbol);
	CUresult result;

	if (!failure || failure->skip)
		return CUDA_SUCCESS;
	result = failure->result;
	failure->result = CUDA_SUCCESS;
	return result;
}

static CUresult check_needs(enum needs needs)
{
	if (on_callback_thread)
		return CUDA_ERROR_NOT_PERMITTED;
	if (needs >= NEED_INIT && exiting)
		return CUDA_ERROR_DEINITIALIZED;
	if (needs >= NEED_INIT && !initialized)
		return CUDA_ERROR_NOT_INITIALIZED;
	if (needs >= NEED_HEALTH && sticky_error)
		return sticky_error;
	return needs >= NEED_CONTEXT ? context_check(context_current()) : CUDA_SUCCESS;
}

/* Returns with the lock held, whatever the result. */
CUresult gate_enter(const char *symbol, enum needs needs)
{
	config_read();
	lock();
	if (++counters.calls == nth.call) {
		nth.hit = entry_name(symbol);
		return nth.result;
	}
	return check_needs(needs) ?: failure_take(symbol);
}

CUresult gate_leave(const char *symbol, CUresult result)
{
	struct failure *failure = failure_find(symbol);

	if (!result && failure && failure->skip)
		failure->skip--;
	unlock();
	return result;
}

static void after_fork(void)
{
	forked = true;
	initialized = false;
}

/* The client's destructors, and exit handlers older than its cuInit(), come after this. */
static void at_exit(void)
{
	lock();
	exiting = !forked;
	unlock();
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
	lock();
	*stats = counters;
	unlock();
}

void cuda_double_fail(const char *name, unsigned int skip, int result)
{
	struct failure *failure;

	if (strchr(name, '_') || !entry_name(name))
		die("cannot fail %s: no entry point has that base name", name);

	lock();
	failure = failure_find(name);
	if (!failure) {
		failure = xcalloc(sizeof(*failure));
		failure->name = xstrdup(name);
		failure->next = failures;
		failures = failure;
	}
	failure->skip = skip;
	failure->result = (CUresult)result;
	unlock();
}

void cuda_double_fail_nth(unsigned int n, int result)
{
	lock();
	nth.call = n && result ? counters.calls + n : 0;
	nth.result = (CUresult)result;
	nth.hit = NULL;
	unlock();
}

const char *cuda_double_failed(void)
{
	const char *name;

	lock();
	name = nth.hit;
	unlock();
	return name;
}
