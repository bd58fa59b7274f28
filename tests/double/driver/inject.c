// SPDX-License-Identifier: GPL-2.0
/* Fault injection: making a chosen driver call fail. */
#include <string.h>

#include "driver.h"

struct failure {
	struct failure *next;
	char *name;
	unsigned int skip;
	CUresult result;
};

static struct failure *failures;
static struct {
	uint64_t call; /* the value of counters.calls at which to fail */
	CUresult result;
	const char *hit;
} nth;

/* @symbol is a base name, with or without a suffix such as "_v2". */
static struct failure *failure_find(const char *symbol)
{
	size_t length = strcspn(symbol, "_");

	for (struct failure *failure = failures; failure; failure = failure->next)
		if (!strncmp(failure->name, symbol, length) && !failure->name[length])
			return failure;
	return NULL;
}

/* Returns the error that cuda_double_fail() has set for this call, if any, and clears it. */
CUresult inject_named(const char *symbol)
{
	struct failure *failure = failure_find(symbol);
	CUresult result;

	if (!failure || failure->skip)
		return CUDA_SUCCESS;
	result = failure->result;
	failure->result = CUDA_SUCCESS;
	return result;
}

/* Returns the error that cuda_double_fail_nth() has set for this call, if any. */
CUresult inject_nth(const char *symbol)
{
	if (counters.calls != nth.call)
		return CUDA_SUCCESS;
	nth.hit = entry_name(symbol);
	return nth.result;
}

/* Counts a successful call towards the @skip of cuda_double_fail(). */
void inject_count_success(const char *symbol)
{
	struct failure *failure = failure_find(symbol);

	if (failure && failure->skip)
		failure->skip--;
}

void cuda_double_fail(const char *name, unsigned int skip, int result)
{
	struct failure *failure;

	if (strchr(name, '_') || !entry_name(name))
		die("cannot fail %s: no entry point has that base name", name);

	entry_lock();
	failure = failure_find(name);
	if (!failure) {
		failure = xcalloc(sizeof(*failure));
		failure->name = xstrdup(name);
		failure->next = failures;
		failures = failure;
	}
	failure->skip = skip;
	failure->result = (CUresult)result;
	entry_unlock();
}

void cuda_double_fail_nth(unsigned int n, int result)
{
	entry_lock();
	nth.call = n && result ? counters.calls + n : 0;
	nth.result = (CUresult)result;
	nth.hit = NULL;
	entry_unlock();
}

const char *cuda_double_failed(void)
{
	const char *name;

	entry_lock();
	name = nth.hit;
	entry_unlock();
	return name;
}
