// SPDX-License-Identifier: MIT
/*
 * The table of pins, and their ranges in gmm.ko. Its events are read by the next call, not a
 * thread.
 */
#include <unistd.h>

#include <libgmm/context.h>

#include "core/counters.h"
#include "core/error.h"
#include "core/vec.h"
#include "pin_table.h"
#include "track/track.h"

#define NOT_QUIET UINT64_MAX
#define MEMLOCK_SHARE 8

static const _Atomic uint64_t no_events;
const _Atomic uint64_t *_Atomic pins_epoch = &no_events;
_Atomic uint64_t pins_quiet_epoch;
struct pin_driver pin_driver;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards the rest */
struct span *pins_stale;
static struct {
	union counter_page *counters; /* NULL until the first pin */
	struct tracker tracker;
	uint64_t seen_epoch, last_number;
	struct span *all;
	_Atomic uint64_t module_pinned; /* not under the lock */
	VEC(struct pin *) by_slot;
} table;

static __thread int saved_errno, saved_cancel;

/* A child has neither the module's table nor its parent's pins. */
static void reset_child(void)
{
	pins_epoch = &no_events;
	pins_quiet_epoch = 0;
	pins_stale = NULL;
	table = (typeof(table)){};
	pthread_mutex_init(&lock, NULL);
}

static void __attribute__((constructor)) handle_forks(void)
{
	pthread_atfork(NULL, NULL, reset_child);
}

void pin_set_cause(struct pin *pin, enum watch_cause cause)
{
	if (pin->cause && !cause)
		span_remove(&pins_stale, &pin->stale);
	else if (!pin->cause && cause)
		span_insert(&pins_stale, &pin->stale);
	pin->cause = cause;
}

static enum watch_cause revalidate(struct pin *pin)
{
	if (track_valid(&table.tracker, pin->handle))
		return WATCH_VALID;
	switch (track_revalidate(&table.tracker, &pin->handle)) {
	case GMM_VERDICT_UNKNOWN:
		/* The driver's own memory is shared, so only an unmap changes its pages. */
		return pin->allocated ? WATCH_VALID : WATCH_UNKNOWN;
	case GMM_VERDICT_UNMAPPED:
		return WATCH_UNMAPPED;
	case GMM_VERDICT_REPLACED:
		return WATCH_REPLACED;
	case GMM_VERDICT_SAME:
		return WATCH_VALID;
	default:
		report_warning("a range could not be checked: %s", gmm_last_error());
		return WATCH_VALID;
	}
}

static void visit(void *arg, size_t slot)
{
	struct pin *pin = slot < table.by_slot.capacity ? table.by_slot.at[slot] : NULL;

	if (pin && pin->cause <= WATCH_UNKNOWN)
		pin_set_cause(pin, revalidate(pin) ?: pin->cause);
}

void pins_lock(void)
{
	saved_errno = errno;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &saved_cancel);
	pthread_mutex_lock(&lock);
	if (table.tracker.slots && !track_changes(&table.tracker, &table.seen_epoch, visit, NULL))
		for (size_t slot = 0; slot < table.by_slot.capacity; slot++)
			visit(NULL, slot);
}

void pins_unlock(void)
{
	store_release(&pins_quiet_epoch, pins_stale ? NOT_QUIET : table.seen_epoch);
	pthread_mutex_unlock(&lock);
	pthread_setcancelstate(saved_cancel, NULL);
	errno = saved_errno;
}

static void open_table(void)
{
	if (table.counters)
		return;
	table.counters = counters_open(GMM_COUNTERS_WATCH);
	if (!track_open(&table.tracker))
		store_release(&pins_epoch, table.tracker.epoch);
	else
		report_warning(
			"without gmm.ko, pins are only counted, and pages that were unmapped or "
			"replaced under them cannot be seen (%s)",
			gmm_last_error());
}

/* The module's pins count against the limit that the program's io_uring or RDMA needs. */
static bool may_pin(uint64_t size)
{
	return table.module_pinned + size <= track_pin_limit() / MEMLOCK_SHARE;
}

/* Returns the value for pin.tracked. Needs no lock. */
static int track(struct pin *pin)
{
	const uint64_t size = pin->bytes.end - pin->bytes.start;
	const bool over = !pin->allocated && !may_pin(size);
	uint32_t range_flags = 0;
	int ret;

	if (!table.tracker.slots)
		return 0;
	ret = track_add(&table.tracker, pin->allocated || over ? GMM_TRACK_WATCH : 0,
			pin->bytes.start, size,
			pin->allocated ? "cuMemHostAlloc" : "cuMemHostRegister", &pin->handle,
			&range_flags);
	pin->module_pinned = !ret && (range_flags & GMM_RANGE_PINNED) ? size : 0;
	table.module_pinned += pin->module_pinned;
	return ret ?: (int)(range_flags | (over ? GMM_RANGE_OVER_LIMIT : 0));
}

static void untrack(struct pin *pin)
{
	if (!pin->handle)
		return;
	if (GMM_SLOT_INDEX(pin->handle) < table.by_slot.capacity)
		table.by_slot.at[GMM_SLOT_INDEX(pin->handle)] = NULL;
	track_release(&table.tracker, pin->handle);
	pin->handle = 0;
	table.module_pinned -= pin->module_pinned;
}

/* Follows a pin's range from now on. Until now, the driver's own page faults have raised events. */
static void follow(struct pin *pin, int tracked)
{
	enum watch_cause cause;

	if (pin->handle && vec_reserve(&table.by_slot, GMM_SLOT_INDEX(pin->handle) + 1)) {
		untrack(pin);
		tracked = -ENOMEM;
	}
	if (tracked < 0)
		report_warning("gmm.ko could not track a range, so it is only counted");
	else if (tracked & GMM_RANGE_OVER_LIMIT)
		report_warning(
			"some ranges exceed an eighth of RLIMIT_MEMLOCK, so only their unmapping is certain "
			"to be seen; raise \"ulimit -l\"");
	if (!pin->handle)
		return;
	table.by_slot.at[GMM_SLOT_INDEX(pin->handle)] = pin;
	cause = revalidate(pin);
	pin_set_cause(pin, cause == WATCH_UNKNOWN ? WATCH_VALID : cause);
}

static void count(const struct pin *pin, int sign)
{
	counter_add(table.counters, GMM_COUNTER_REGISTERED,
		    sign * (pin->bytes.end - pin->bytes.start));
}

static void drop(struct pin *pin)
{
	untrack(pin);
	if (pin->dropped)
		return;
	pin->dropped = true;
	count(pin, -1);
	report_event(WATCH_DROPPED, pin->number);
}

static void unlink_pin(struct pin *pin)
{
	pin_set_cause(pin, WATCH_VALID);
	span_remove(&table.all, &pin->bytes);
	if (pin->handle)
		table.by_slot.at[GMM_SLOT_INDEX(pin->handle)] = NULL;
}

bool pin_unregister(struct pin *pin, bool renew)
{
	void *addr = (void *)(uintptr_t)pin->bytes.start;
	int tracked;

	if (pin_driver.unreg(addr))
		return false;
	untrack(pin);
	tracked = renew ? track(pin) : 0;
	if (!renew || pin_driver.reg(addr, pin->bytes.end - pin->bytes.start, pin->flags)) {
		drop(pin);
		return !renew;
	}
	pin_set_cause(pin, WATCH_VALID);
	follow(pin, tracked);
	return true;
}

static bool find_driver(void)
{
	struct pin_driver *d = &pin_driver;

	if (d->unreg != NULL)
		return true;
	d->pop = ENTRY(cuCtxPopCurrent);
	d->push = ENTRY(cuCtxPushCurrent);
	d->synchronize = ENTRY(cuCtxSynchronize);
	d->is_capturing = ENTRY(cuStreamIsCapturing);
	d->reg = ENTRY(cuMemHostRegister);
	if (d->pop && d->push && d->synchronize && d->is_capturing && d->reg)
		d->unreg = ENTRY(cuMemHostUnregister);
	return d->unreg != NULL;
}

struct pin *pin_create(void *addr, size_t size, unsigned int flags, bool allocated)
{
	const struct span bytes = { (uintptr_t)addr, (uintptr_t)addr + size };
	struct pin *pin = bytes.end > bytes.start && find_driver() ? calloc(1, sizeof(*pin)) : NULL;
	const int error = errno;

	if (!pin)
		return NULL;
	*pin = (struct pin){ bytes, bytes, .flags = flags, .allocated = allocated };
	DRIVER(cuCtxGetCurrent, &pin->context);
	pins_lock();
	open_table();
	pins_unlock();
	pin->tracked = track(pin);
	errno = error;
	return pin;
}

/* The driver has accepted @pin, so it has dropped whatever else is there. */
static void replace_overlaps(const struct pin *pin)
{
	struct span *bytes = NULL;

	while ((bytes = span_find(table.all, bytes, pin->bytes.start, pin->bytes.end))) {
		struct pin *old = container_of(bytes, struct pin, bytes);

		drop(old);
		pin_set_cause(old, WATCH_VALID);
		if (bytes->start != pin->bytes.start)
			continue;
		unlink_pin(old);
		free(old);
		bytes = NULL;
	}
}

CUresult pin_add(struct pin *pin, const char *call, CUresult result)
{
	const int error = errno;
	struct watch_message *message = NULL;
	size_t length;

	if (!pin)
		return result;
	if (!result)
		message = report_create(call, pin->bytes.start, pin->bytes.end - pin->bytes.start,
					&length);
	pins_lock();
	if (message) {
		replace_overlaps(pin);
		span_insert(&table.all, &pin->bytes);
		count(pin, 1);
		message->event = WATCH_PINNED;
		message->pin = pin->number = ++table.last_number;
		report_send(message, length);
		follow(pin, pin->tracked);
	} else {
		untrack(pin);
		free(pin);
	}
	pins_unlock();
	free(message);
	errno = error;
	return result;
}

static struct pin *find_at(uint64_t addr, bool allocated)
{
	struct span *bytes;

	span_for_each(bytes, table.all, addr, addr + 1) {
		struct pin *pin = container_of(bytes, struct pin, bytes);

		if (bytes->start == addr && pin->allocated == allocated)
			return pin;
	}
	return NULL;
}

/* It leaves the table first, since afterwards another thread may pin the same address. */
CUresult pin_release(CUresult (*release)(void *), void *addr, bool allocated)
{
	enum watch_cause cause = WATCH_VALID;
	struct pin *pin;
	CUresult result;

	pins_lock();
	pin = find_at((uintptr_t)addr, allocated);
	if (pin) {
		cause = pin->cause;
		unlink_pin(pin);
	}
	pins_unlock();
	result = pin && pin->dropped ? CUDA_SUCCESS : release(addr);
	if (!pin)
		return result;

	pins_lock();
	if (result) {
		span_insert(&table.all, &pin->bytes);
		if (pin->handle)
			table.by_slot.at[GMM_SLOT_INDEX(pin->handle)] = pin;
		pin_set_cause(pin, revalidate(pin) ?: cause);
	} else {
		untrack(pin);
		count(pin, pin->dropped ? 0 : -1);
		report_event(WATCH_UNPINNED, pin->number);
		free(pin);
	}
	pins_unlock();
	return result;
}

void pins_drop_context(CUcontext context)
{
	struct span *bytes, *next;

	pins_lock();
	for (bytes = span_find(table.all, NULL, 0, UINT64_MAX); bytes; bytes = next) {
		struct pin *pin = container_of(bytes, struct pin, bytes);

		next = span_find(table.all, bytes, 0, UINT64_MAX);
		if (pin->context != context)
			continue;
		unlink_pin(pin);
		drop(pin);
		free(pin);
	}
	pins_unlock();
}

bool pins_exist(void)
{
	bool any;

	pins_lock();
	any = table.all;
	pins_unlock();
	return any;
}
