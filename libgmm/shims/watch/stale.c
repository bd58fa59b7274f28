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

/* Queued work may still be using the old pages, as it is entitled to. */
static bool repair(struct pin *pin, bool renew)
{
	CUcontext context;
	bool done;

	if (!watch_repairs || pin->allocated || pin->dropped || pin_driver.synchronize() ||
	    pin_driver.push(pin->context))
		return false;
	done = !pin_driver.synchronize() && pin_unregister(pin, renew);
	pin_driver.pop(&context);
	return done;
}

/* A copy can do without a registration. A graph's node cannot, since it was built with one. */
static bool repair_for(const struct pin_use *use, struct pin *pin, uint64_t start, uint64_t end)
{
	if (!watch_repairs || !is_mapped(start, end))
		return false;
	if (use->in_graph)
		return is_mapped(pin->bytes.start, pin->bytes.end) && repair(pin, true);
	return repair(pin, true) || pin->dropped;
}

static void report(enum watch_event event, const struct pin *pin, enum watch_cause cause,
		   bool repaired, const char *call, uint64_t addr, uint64_t size)
{
	size_t length;
	struct watch_message *message = report_create(call, addr, size, &length);

	if (!message)
		return;
	message->event = event;
	message->pin = pin->number;
	message->cause = cause;
	message->repaired = repaired;
	report_send(message, length);
	free(message);
}

/* Stream 0 is the thread's own in a per-thread variant, and otherwise cannot be captured. */
static bool is_captured(const struct pin_use *use)
{
	CUstreamCaptureStatus status;

	return use->stream &&
	       !pin_driver.is_capturing(*use->stream ?: CU_STREAM_PER_THREAD, &status) &&
	       status != CU_STREAM_CAPTURE_STATUS_NONE;
}

bool pins_allow_use(const struct pin_use *use, uint64_t addr, uint64_t size)
{
	const uint64_t end = addr + size;
	struct pin *pin = NULL;
	bool allowed = true;

	if (end <= addr)
		return true;
	pins_lock();
	while ((pin = next_stale(pin, addr, end))) {
		const enum watch_cause cause = pin->cause;
		bool repaired;

		if (pin->dropped && !use->in_graph)
			continue;
		/* A captured copy does not run. The launches of its graph are checked. */
		if (is_captured(use))
			break;
		repaired = repair_for(use, pin, addr, end);
		report(WATCH_USED, pin, cause, repaired, use->call, addr, size);
		if (cause == WATCH_UNKNOWN && !repaired && !pin->dropped)
			pin_set_cause(pin, WATCH_VALID);
		else
			allowed &= repaired;
	}
	pins_unlock();
	return allowed;
}

/* The driver may refuse a registration that only shares a page with another. */
bool pins_explain_conflict(CUresult result, uint64_t addr, uint64_t size)
{
	const uint64_t start = align_down(addr, getpagesize()),
		       end = align_up(addr + size, getpagesize());
	struct pin *pin = NULL;
	bool retry = false;

	pins_lock();
	while ((pin = next_stale(pin, start, end))) {
		bool repaired;

		if (pin->dropped || pin->cause == WATCH_UNKNOWN ||
		    result != (pin->allocated ? CUDA_ERROR_INVALID_VALUE :
						CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED))
			continue;
		repaired = repair(pin, false);
		report(WATCH_BLOCKED, pin, pin->cause, repaired, "cuMemHostRegister", addr, size);
		retry |= repaired;
	}
	pins_unlock();
	return retry;
}
