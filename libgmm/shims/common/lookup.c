// SPDX-License-Identifier: MIT
/* Hands out thunks in place of the functions that dlsym() and cuGetProcAddress() find. */
#include <string.h>

#include "intercept.h"

typedef CUresult old_lookup_fn(const char *name, void **out, int version, cuuint64_t flags);

static const struct intercepted *find(const char *name, int version);

static void *wrap(const struct intercepted *call, void *function)
{
	if (function == call->export)
		return function;
	for (size_t i = 0; i < THUNKS; i++) {
		void *target = NULL;

		if (function == call->thunks[i] ||
		    atomic_compare_exchange_strong(&call->targets[i], &target, function) ||
		    target == function)
			return call->thunks[i];
	}
	intercept_lost(call->symbol);
	return function;
}

/*
 * Replaces the result of a lookup with a thunk, if the call is intercepted. At a version newer than
 * the toolkit's the function may have other parameters, and then cannot be intercepted.
 */
static CUresult looked_up(CUresult result, const char *name, void **out, int version,
			  cuuint64_t flags)
{
	const struct intercepted *call = result || !*out ? NULL : find(name, version);
	void *known = NULL;

	if (!call)
		return result;
	if (version > CUDA_VERSION &&
	    (DRIVER(cuGetProcAddress, name, &known, CUDA_VERSION, flags, NULL) || known != *out))
		intercept_lost(name);
	else
		*out = wrap(call, *out);
	return result;
}

static CUresult on_old_lookup(old_lookup_fn *next, const char *name, void **out, int version,
			      cuuint64_t flags)
{
	return looked_up(next(name, out, version, flags), name, out, version, flags);
}

static CUresult on_lookup(typeof(cuGetProcAddress_v2) *next, const char *name, void **out,
			  int version, cuuint64_t flags, CUdriverProcAddressQueryResult *status)
{
	return looked_up(next(name, out, version, flags, status), name, out, version, flags);
}

/* clang-format off */
#define CALLS(X) \
	X(GetProcAddress, 1, on_old_lookup, (name, out, version, flags), \
	  const char *name, void **out, int version, cuuint64_t flags) \
	X(GetProcAddress_v2, 12000, on_lookup, (name, out, version, flags, status), \
	  const char *name, void **out, int version, cuuint64_t flags, \
	  CUdriverProcAddressQueryResult *status)
/* clang-format on */

INTERCEPT_TABLE(lookup_calls, CALLS);

static bool matches(const struct intercepted *call, const char *name, int version)
{
	const size_t length = strlen(name);

	if (!version)
		return !strcmp(call->symbol, name);
	return call->since && call->since <= version && !strncmp(call->symbol, name, length) &&
	       (!call->symbol[length] || call->symbol[length] == '_');
}

/* Finds what cuGetProcAddress() returns for @name at @version; or the symbol @name, if that is 0. */
static const struct intercepted *find(const char *name, int version)
{
	const struct intercepted *best = NULL, *call = lookup_calls;

	for (size_t next = 0; call; call = intercept_tables[next++])
		for (; call->symbol; call++)
			if (matches(call, name, version) && (!best || call->since > best->since))
				best = call;
	return best;
}

void *intercept_export(const char *symbol)
{
	const struct intercepted *call = find(symbol, 0);

	return call ? call->export : NULL;
}

void *intercept_wrap(const char *symbol, void *function)
{
	return wrap(find(symbol, 0), function);
}
