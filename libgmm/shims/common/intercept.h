/* SPDX-License-Identifier: MIT */
/*
 * Interception of the CUDA driver's calls by a preloaded library, the *shim*.
 *
 * Each call has a handler, which receives the function to forward the call to; an exported symbol,
 * for code that links the driver; and a few thunks, which dlsym() and cuGetProcAddress() return. A
 * thunk is permanently bound to one function. One name can need several: for its per-thread
 * variant, or when another library interposes on the driver and looks up the same names.
 */
#ifndef INTERCEPT_H
#define INTERCEPT_H

#include <cuda.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

#define EXPORT __attribute__((visibility("default")))
#define THUNKS 4

struct intercepted {
	const char *symbol;
	int since; /* the first version at which cuGetProcAddress() finds it, or 0 for never */
	void *export;
	void *_Atomic *targets;
	void *thunks[THUNKS];
};

/* The shim defines these. The list ends with NULL, and each table with an empty row. */
extern const struct intercepted *const intercept_tables[];
/* Called when the program has got a function of this name that cannot be intercepted. */
void intercept_lost(const char *name);

/* lookup.c */

/* Returns the shim's own definition of @symbol, or NULL if it is not intercepted. */
void *intercept_export(const char *symbol);
/* Returns the replacement for @function, which a lookup of the intercepted @symbol has found. */
void *intercept_wrap(const char *symbol, void *function);

/* dlsym.c */

/* Looks up @symbol in the driver. Never loads the driver, and never returns a thunk. */
void *driver_symbol(const char *symbol);
/* Returns what a linked call would have reached. */
void *next_symbol(const char *symbol);

#define STRING(symbol) #symbol
/* The driver's own function for the prototype that cuda.h gives @call, or NULL. */
#define ENTRY(call) ((typeof(call) *)driver_symbol(STRING(call)))

#define DRIVER(call, ...)                                                \
	({                                                               \
		static void *_Atomic known_;                             \
		typeof(call) *entry_ = known_;                           \
                                                                         \
		if (!entry_)                                             \
			known_ = entry_ = ENTRY(call);                   \
		entry_ ? entry_(__VA_ARGS__) : CUDA_ERROR_NOT_SUPPORTED; \
	})

/*
 * INTERCEPT_TABLE(name, CALLS) defines a table and its functions. CALLS(X) has a row for each
 * symbol: X(symbol, since, handler, (arguments), parameters...). The symbol is given without its
 * "cu", so that cuda.h's macros do not rename it.
 */
/* clang-format off */
#define INTERCEPT_LIST(...) __VA_ARGS__

#define INTERCEPT_THUNK(call, n, handler, arguments, ...) \
	static CUresult call##_thunk##n(__VA_ARGS__) \
	{ \
		return handler(call##_targets[n], INTERCEPT_LIST arguments); \
	}

#define INTERCEPT_DEFINE(call, since, handler, arguments, ...) \
	static void *_Atomic call##_targets[THUNKS]; \
	INTERCEPT_THUNK(call, 0, handler, arguments, __VA_ARGS__) \
	INTERCEPT_THUNK(call, 1, handler, arguments, __VA_ARGS__) \
	INTERCEPT_THUNK(call, 2, handler, arguments, __VA_ARGS__) \
	INTERCEPT_THUNK(call, 3, handler, arguments, __VA_ARGS__) \
	EXPORT CUresult call##_export(__VA_ARGS__) __asm__("cu" #call); \
	CUresult call##_export(__VA_ARGS__) \
	{ \
		static void *_Atomic next; \
 \
		if (!next) \
			next = next_symbol("cu" #call); \
		return next ? handler(next, INTERCEPT_LIST arguments) : CUDA_ERROR_NOT_INITIALIZED; \
	}

#define INTERCEPT_ROW(call, since, ...) \
	{ "cu" #call, since, call##_export, call##_targets, \
	  { call##_thunk0, call##_thunk1, call##_thunk2, call##_thunk3 } },

#define INTERCEPT_TABLE(name, CALLS) \
	CALLS(INTERCEPT_DEFINE) \
	const struct intercepted name[] = { CALLS(INTERCEPT_ROW) {} }
/* clang-format on */

#endif /* INTERCEPT_H */
