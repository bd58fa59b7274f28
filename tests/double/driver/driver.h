/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The double's internals. One lock covers all state and is held for the whole of an
 * entry point. Only queue.c drops it: to sleep, and around a host function.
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
#include "twin.h"

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))

#define COMPUTE_CAPABILITY 90
#define MAX_BLOCK_THREADS 1024
#define MAX_BLOCK_Z 64
#define MAX_GRID_YZ 65535
#define MAX_SHARED_BYTES (48 * 1024)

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

static inline CUresult put_int(int *out, int value)
{
	if (!out)
		return CUDA_ERROR_INVALID_VALUE;
	*out = value;
	return CUDA_SUCCESS;
}

/* gate.c: what every entry point passes through. */

/* Each level includes those before it. */
enum needs {
	NEED_NOTHING,
	NEED_INIT,
	NEED_HEALTH, /* no asynchronous fault so far */
	NEED_CONTEXT,
};

extern pthread_mutex_t driver_lock;
extern struct cuda_double_stats counters;
extern CUresult sticky_error;
extern _Thread_local bool on_callback_thread;

CUresult gate_enter(const char *symbol, enum needs needs);
CUresult gate_leave(const char *symbol, CUresult result);

/* The body of an entry point: evaluates @work under the lock, if the gate allows it. */
#define CALL(needs, work) gate_leave(__func__, gate_enter(__func__, needs) ?: (work))

_Noreturn void die(const char *format, ...) __attribute__((format(printf, 1, 2)));
void *xcalloc(size_t size);
char *xstrdup(const char *string);
void *xgrow(void *array, size_t count, size_t size);

/* lookup.c and context.c */

bool entry_exists(const char *name);
CUresult context_check(void);
bool context_is_primary(CUcontext context);

/* handle.c: handles are not pointers, and the last one freed is the next one given. */

struct handle_type {
	void (*release)(void *object);
	bool part; /* dies with another object, and is not counted */
};

void *handle_new(const struct handle_type *type, void *object);
void *handle_get(const struct handle_type *type, const void *handle);
bool handle_free(const struct handle_type *type, const void *handle);
void handle_free_all(void);

/* ranges.c: a sorted set of disjoint address ranges. */

struct range {
	uintptr_t start;
	uintptr_t end;
};

struct ranges {
	struct range **at;
	size_t count;
};

static inline bool range_holds(const struct range *range, uintptr_t start, size_t size)
{
	return start >= range->start && start <= range->end && size <= range->end - start;
}

struct range *ranges_find(const struct ranges *set, uintptr_t start, size_t size);
void ranges_add(struct ranges *set, struct range *range);
void ranges_remove(struct ranges *set, const struct range *range);

/* memory.c: device memory. */

bool memory_is_device(uintptr_t address);
bool memory_is_allocated(uintptr_t start, size_t size);
bool memory_open(uintptr_t start, size_t size);
void memory_close(void);
void memory_free_all(void);

/* pin.c: access to pages, whatever their address has come to mean. */

struct pin;

int pin_create(uintptr_t start, uintptr_t end, struct pin **out);
void pin_destroy(struct pin *pin);
void pin_copy(const struct pin *to_pin, uintptr_t to, const struct pin *from_pin, uintptr_t from,
	      size_t size);

/* registration.c */

struct registration {
	struct range range;
	struct pin *pin; /* NULL if it is unbound */
	bool read_only;
};

const struct registration *registration_find(uintptr_t start, size_t size);
void registration_free_all(void);

/* image.c and module.c */

struct param {
	size_t offset;
	size_t size;
};

struct function {
	struct function *next;
	CUfunction handle;
	uint64_t module;
	char *name;
	struct param *params;
	size_t param_count;
};

CUresult image_parse(const void *image, struct function **functions);
const struct function *function_get(CUfunction handle);
bool module_is_loaded(uint64_t module);

/* Operations: what a stream queues and a graph node holds. */

/* A place in a stream. Neither kind of number repeats, and zeros are long past. */
struct point {
	uint64_t stream;
	uint64_t op;
};

enum place {
	PLACE_DEVICE,
	PLACE_PINNED,
	PLACE_PAGEABLE,
};

struct side {
	uintptr_t address;
	enum place place;
};

struct copy {
	struct side to;
	struct side from;
	size_t size;
};

struct launch {
	const struct twin *twin;
	uint64_t module;
	struct twin_dim grid;
	struct twin_dim block;
	uint64_t count;
};

struct op {
	struct op *next;
	uint64_t number;
	enum {
		OP_WAIT,
		OP_COPY,
		OP_LAUNCH,
		OP_HOST,
	} kind;
	union {
		struct point wait;
		struct copy copy;
		struct launch launch;
		CUDA_HOST_NODE_PARAMS host;
	};
	size_t words;
	uint64_t args[]; /* a launch's struct, padded to whole words */
};

/* copy.c and launch.c */

CUresult copy_from_params(const CUDA_MEMCPY3D *params, struct op **out);
CUresult copy_run(const struct copy *copy);
CUresult launch_from_params(const CUDA_KERNEL_NODE_PARAMS *params, struct op **out);
CUresult launch_run(struct op *op);

/* queue.c: when work runs. */

struct stream;

struct op *op_new(const struct op *model, size_t words);
struct op *op_clone(const struct op *op);

struct stream *queue_create(bool blocking);
void queue_abandon(struct stream *stream);
struct stream *queue_legacy(void);
struct stream *queue_per_thread(void);
struct point queue_push(struct stream *stream, struct op *op);
struct point queue_push_wait(struct stream *stream, struct point point);
struct point queue_end(const struct stream *stream);
CUresult queue_poll(struct point point);
CUresult queue_wait(struct point point);
void queue_drain(void);
bool queue_uses_range(const struct range *range, enum place place);
bool queue_uses_module(uint64_t module);

/* stream.c */

CUresult host_from_params(const CUDA_HOST_NODE_PARAMS *params, struct op **out);
struct stream *stream_get(CUstream handle);
CUresult stream_submit(CUstream handle, struct op *op);

#endif /* DRIVER_H */
