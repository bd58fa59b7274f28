/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The double's internals. One lock protects all state and is held throughout an entry point. Only
 * queue.c drops it: to sleep, and around a host function.
 */
#ifndef DRIVER_H
#define DRIVER_H

#include <cuda.h>
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <unistd.h>

#include "../double.h"
#include "../switches.h"

/* The double also has the first versions of these, which cuda.h may redefine to the second. */
#undef cuGetProcAddress
#undef cuGraphAddDependencies
#undef cuGraphGetEdges
CUresult cuGetProcAddress(const char *symbol, void **pfn, int cudaVersion, cuuint64_t flags);
#if CUDA_VERSION >= 13000
CUresult cuGraphAddDependencies(CUgraph hGraph, const CUgraphNode *from, const CUgraphNode *to,
				size_t numDependencies);
CUresult cuGraphGetEdges(CUgraph hGraph, CUgraphNode *from, CUgraphNode *to, size_t *numEdges);
#endif

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))

#define MIB (1UL << 20)
#define JUNK 0xdb

#define MAX_DEVICES 8
#define COMPUTE_CAPABILITY 90
#define MAX_BLOCK_THREADS 1024
#define MAX_BLOCK_Z 64
#define MAX_GRID_YZ 65535
#define MAX_SHARED_BYTES (48 * 1024)
#define MAX_SHARED_BYTES_OPTIN (227 * 1024)

static inline uintptr_t align_down(uintptr_t value, uintptr_t unit)
{
	return value & ~(unit - 1);
}

static inline uintptr_t align_up(uintptr_t value, uintptr_t unit)
{
	return align_down(value + unit - 1, unit);
}

static inline uintptr_t page_size(void)
{
	return (uintptr_t)getpagesize();
}

/* Stores an entry point's result, and refuses a NULL @out. */
#define PUT(out, value) ((out) ? (*(out) = (value), CUDA_SUCCESS) : CUDA_ERROR_INVALID_VALUE)

/* entry.c: the checks that every entry point makes. */

/* Each level includes those before it. */
enum needs {
	NEED_NOTHING,
	NEED_INIT,
	NEED_NO_FAULT, /* no asynchronous fault so far */
	NEED_CONTEXT,
};

extern pthread_mutex_t driver_lock;
extern struct cuda_double_stats counters;
extern CUresult sticky_error;
extern _Thread_local bool on_callback_thread;

void entry_lock(void);
void entry_unlock(void);
CUresult entry_begin(const char *symbol, enum needs needs);
CUresult entry_end(const char *symbol, CUresult result);

/* The body of an entry point: evaluates @work under the lock, if the entry checks pass. */
#define CALL(needs, work) entry_end(__func__, entry_begin(__func__, needs) ?: (work))

/* For the calls that may or may not work before cuInit(). */
#define NEED_INIT_UNLESS_EARLY (config_read(), config.early_queries ? NEED_NOTHING : NEED_INIT)

/* inject.c: fault injection. Caller holds the lock. */

CUresult inject_nth(const char *symbol);
CUresult inject_named(const char *symbol);
void inject_count_success(const char *symbol);

/* util.c */

_Noreturn void die(const char *format, ...) __attribute__((format(printf, 1, 2)));
void *xcalloc(size_t size);
char *xstrdup(const char *string);
void *xgrow(void *array, size_t count, size_t size);

/* config.c: the settings from CUDA_DOUBLE. */

struct config {
	unsigned long devices;
	unsigned long driver;
	unsigned long memory; /* of each device, in bytes */
	unsigned long granule; /* in bytes */
	long numa;
	char model[256];
	bool interleave;
	bool peer_access;
	bool empty_kernels;
	bool no_vmm;
	bool no_register;
	bool no_read_only;
#define SWITCH(name, section, effect) bool name;
	CUDA_DOUBLE_SWITCHES(SWITCH)
#undef SWITCH
};

extern struct config config;

void config_read(void);

/* proc_address.c and per_thread.c */

/* A table ends in an empty row, and has the rows of one name oldest first. */
struct entry {
	const char *name;
	void *function;
	int version;
};

/* Compiles only if the function has the type that cudaTypedefs.h gives that version. */
#define TYPED(call, abi) _Generic(&(call), PFN_##abi : (void *)(call))

extern const struct entry per_thread_entries[];
extern _Thread_local bool null_is_per_thread;

const char *entry_name(const char *symbol);

/* device.c */

CUresult device_check(CUdevice device);
bool device_charge(CUdevice device, size_t size);
void device_uncharge(CUdevice device, size_t size);

/* context.c: a context is never freed, so one may be held while the lock is dropped. */

struct CUctx_st {
	struct CUctx_st *next;
	CUdevice device;
	uint64_t id; /* 0 while it is destroyed */
	uint64_t peers[MAX_DEVICES]; /* the ids of the contexts that it has enabled access to */
};

CUcontext context_current(void);
CUresult context_check(CUcontext context);

/* handle.c: handles are table indices, not pointers. The last one freed is reused first. */

struct handle_type {
	void (*release)(void *object);
	bool part; /* freed with its owning object; not counted */
	bool implicit; /* freed with its context; not counted */
	bool global; /* belongs to no context */
};

void *handle_new(const struct handle_type *type, void *object);
void *handle_get(const struct handle_type *type, const void *handle);
CUcontext handle_context(const void *handle);
void handle_move(const void *handle, CUcontext context);
bool handle_free(const struct handle_type *type, const void *handle);
void handle_free_all(CUcontext context);

/* ranges.c: a sorted set of disjoint address ranges. */

struct range {
	uintptr_t start;
	uintptr_t end;
};

struct ranges {
	struct range **at;
	size_t count;
};

static inline bool range_contains(const struct range *range, uintptr_t start, size_t size)
{
	return start >= range->start && start <= range->end && size <= range->end - start;
}

static inline bool range_overlaps(const struct range *range, uintptr_t start, size_t size)
{
	return start < range->end && (start >= range->start || range->start - start < size);
}

struct range *ranges_find(const struct ranges *set, uintptr_t start, size_t size);
void ranges_add(struct ranges *set, struct range *range);
void ranges_remove(struct ranges *set, const struct range *range);

#endif /* DRIVER_H */
