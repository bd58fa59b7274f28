/* SPDX-License-Identifier: MIT */
/*
 * The shim of "gmm watch". A *pin* is host memory that the program has registered with CUDA or has
 * allocated from it. Each has a range in gmm.ko.
 *
 * A call is forwarded unchanged unless it involves a stale pin. If the shim itself fails, it only
 * sees less. No symbol is looked up under a lock, since a library's constructor may call CUDA.
 *
 * While nothing is stale, a copy costs two more loads and a comparison. A registration captures a
 * stack. The gmm command reads symbols from disk, only for the stacks that it shows.
 */
#ifndef WATCH_H
#define WATCH_H

#include "core/util.h"
#include "intercept.h"
#include "protocol.h"

/* What a refused call returns. Unlike an illegal address, it does not ruin the context. */
#define WATCH_REFUSED CUDA_ERROR_INVALID_VALUE

/* stack.c */

/* Writes the caller's stack to @message, without the shim's frames. Returns its length. */
size_t stack_capture(struct watch_message *message);

/* report.c */

extern bool watch_repairs;

/* Sends @message with @length bytes of its text. For a fault, waits until it has been printed. */
void report_send(struct watch_message *message, size_t length);
/* Returns a message with the caller's stack, to be freed; or NULL. */
struct watch_message *report_create(const char *call, uint64_t addr, uint64_t size, size_t *length);
void report_event(enum watch_event event, uint64_t pin);
void report_warning(const char *format, ...) __printf(1, 2);

/* pins.c */

struct pin;

/* Equal while no pin is stale, and gmm.ko has seen no new event. */
extern const _Atomic uint64_t *_Atomic pins_epoch;
extern _Atomic uint64_t pins_quiet_epoch;

static inline bool pins_are_valid(void)
{
	return load_acquire(load_acquire(&pins_epoch)) == load_acquire(&pins_quiet_epoch);
}

/* Starts to track memory that is about to be registered, or has just been allocated. May be NULL. */
struct pin *pin_create(void *addr, size_t size, unsigned int flags, bool allocated);
/* Adds @pin if @result is a success, and frees it otherwise. Returns @result. */
CUresult pin_add(struct pin *pin, const char *call, CUresult result);
/* Calls the driver's @release on the pin that starts at @addr. */
CUresult pin_release(CUresult (*release)(void *), void *addr, bool allocated);
/* Drops the pins that @context has made, since it has been destroyed. */
void pins_drop_context(CUcontext context);
bool pins_exist(void);

/* stale.c */

struct pin_use {
	const char *call;
	const CUstream *stream; /* if the call is asynchronous */
	bool in_graph;
};

/* Reports the stale pins in a range. Returns whether the call may go on. */
bool pins_allow_use(const struct pin_use *use, uint64_t addr, uint64_t size);
/* Reports the stale pins that explain a registration's @result. Returns whether to try again. */
bool pins_explain_conflict(CUresult result, uint64_t addr, uint64_t size);
/* The same for an allocation that has failed with CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED. */
bool pins_explain_failed_alloc(uint64_t size);

/* captures.c */

extern atomic_int captures_open;

/* copies.c */

struct host_range {
	uint64_t addr, size;
};

/* Finds the destination and the source of a copy. The size of an array's is 0. */
void copy_ranges(const CUDA_MEMCPY3D *copy, struct host_range ranges[2]);

extern const struct intercepted capture_calls[], copy_calls[], graph_calls[], memory_calls[];

#endif /* WATCH_H */
