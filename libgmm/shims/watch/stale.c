// SPDX-License-Identifier: MIT
/* Reports and repairs the stale pins that a call meets. */
#include <sys/mman.h>
#include <unistd.h>

#include "pin_table.h"

static struct pin *next_stale(const struct pin *after, uint64_t start, uint64_t end)
{
	struct span *stale = span_find(pins_stale, after ? &after->stale : NULL, start, end);

	return stale ? container_of(stale, struct pin, stale) : NULL;
}

/* With MS_ASYNC, msync() does nothing but look for holes. */
static bool is_mapped(uint64_t start, uint64_t end)
{
	start = align_down(start, getpagesize());
	return !msync((void *)(uintptr_t)start, end - start, MS_ASYNC);
}

static bool can_repair(const struct pin *pin)
{
	/* Waiting for the context would invalidate a capture. */
	return watch_repairs && !pin->allocated && !pin->dropped && pin->cause != WATCH_UNKNOWN &&
	       !captures_open;
}

/*
 * Waits for queued work, which is entitled to the old pages. That may need another thread to make a
 * call, so the lock is dropped meanwhile, and @pin is invalid afterwards. Returns whether the pin is
 * now out of the way; with @needed, whether it is registered anew.
 */
static bool repair(const struct pin *pin, bool renew, bool needed)
{
	const uint64_t start = pin->bytes.start, number = pin->number;
	CUcontext context = pin->context;
	struct pin *again = NULL;
	bool pushed, done;

	pins_unlock();
	pushed = !pin_driver.synchronize() && !pin_driver.push(context);
	done = pushed && !pin_driver.synchronize();
	pins_lock();
	while ((again = next_stale(again, start, start + 1)) && again->number != number)
		;
	if (done && again)
		done = (!again->dropped && pin_unregister(again, renew)) ||
		       (again->dropped && !needed);
	if (pushed)
		pin_driver.pop(&context);
	return done;
}

struct fault {
	enum watch_event event;
	const char *call;
	uint64_t addr, size;
};

static void report(const struct fault *fault, uint64_t pin, enum watch_cause cause, bool repaired)
{
	size_t length;
	struct watch_message *message =
		report_create(fault->call, fault->addr, fault->size, &length);

	if (!message)
		return;
	message->event = fault->event;
	message->pin = pin;
	message->cause = cause;
	message->repaired = repaired;
	report_send(message, length);
	free(message);
}

/* Reports first, since a repair may wait for ever. Returns and invalidates as repair() does. */
static bool report_and_repair(const struct fault *fault, const struct pin *pin, bool possible,
			      bool needed)
{
	const enum watch_cause cause = pin->cause;
	const uint64_t number = pin->number;

	possible = possible && can_repair(pin);
	report(fault, number, cause, possible);
	if (!possible)
		return false;
	if (repair(pin, fault->event == WATCH_USED, needed))
		return true;
	report(fault, number, cause, false);
	return false;
}

/* Returns the first stale pin in the range that is not dropped, or any if @all; and advances *@at. */
static struct pin *take_stale(uint64_t *at, uint64_t end, bool all)
{
	struct pin *pin = NULL;

	while (*at < end && (pin = next_stale(pin, *at, end)) && pin->dropped && !all)
		;
	if (pin)
		*at = pin->bytes.end;
	return pin;
}

/* Stream 0 is the thread's own in a per-thread variant, and otherwise cannot be captured. */
static bool is_captured(const struct pin_use *use)
{
	CUstreamCaptureStatus status;

	return use->stream &&
	       !pin_driver.is_capturing(*use->stream ?: CU_STREAM_PER_THREAD, &status) &&
	       status != CU_STREAM_CAPTURE_STATUS_NONE;
}

/* A copy can do without a registration. A graph's node cannot, since it was built with one. */
bool pins_allow_use(const struct pin_use *use, uint64_t addr, uint64_t size)
{
	const struct fault fault = { WATCH_USED, use->call, addr, size };
	const uint64_t end = addr + size;
	bool allowed = true;
	struct pin *pin;

	pins_lock();
	/* A captured copy does not run. The launches of its graph are checked. */
	for (uint64_t at = addr;
	     (pin = take_stale(&at, end, use->in_graph)) && !is_captured(use);) {
		if (pin->cause == WATCH_UNKNOWN) {
			report(&fault, pin->number, pin->cause, false);
			pin_set_cause(pin, WATCH_VALID);
			continue;
		}
		allowed &= report_and_repair(
			&fault, pin,
			is_mapped(addr, end) &&
				(!use->in_graph || is_mapped(pin->bytes.start, pin->bytes.end)),
			use->in_graph);
	}
	pins_unlock();
	return allowed;
}

/* The driver may refuse a registration that only shares a page with another. */
bool pins_explain_conflict(CUresult result, uint64_t addr, uint64_t size)
{
	const struct fault fault = { WATCH_BLOCKED, "cuMemHostRegister", addr, size };
	const uint64_t end = align_up(addr + size, getpagesize());
	bool retry = false;
	struct pin *pin;

	pins_lock();
	for (uint64_t at = align_down(addr, getpagesize()); (pin = take_stale(&at, end, false));)
		if (pin->cause != WATCH_UNKNOWN &&
		    result == (pin->allocated ? CUDA_ERROR_INVALID_VALUE :
						CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED))
			retry |= report_and_repair(&fault, pin, true, false);
	pins_unlock();
	return retry;
}

/* The driver does not say which address it chose, so any pin with a hole may be the cause. */
bool pins_explain_failed_alloc(uint64_t size)
{
	bool retry = false;
	struct pin *pin;

	pins_lock();
	for (uint64_t at = 0; (pin = take_stale(&at, UINT64_MAX, false));) {
		const struct fault fault = { WATCH_BLOCKED, "cuMemHostAlloc", pin->bytes.start,
					     size };

		if (!is_mapped(pin->bytes.start, pin->bytes.end))
			retry |= report_and_repair(&fault, pin, true, false);
	}
	pins_unlock();
	return retry;
}
