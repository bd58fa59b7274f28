// SPDX-License-Identifier: GPL-2.0
/*
 * Registered host memory. A registration covers the bytes that the client named, but it
 * pins whole pages and excludes every other registration from them.
 */
#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "driver.h"

#define KNOWN_FLAGS \
	(CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP | CU_MEMHOSTREGISTER_READ_ONLY)

static struct ranges registrations;

/* The lowest registration that shares a byte with the range. */
const struct registration *registration_find(uintptr_t start, size_t size)
{
	return (struct registration *)ranges_find(&registrations, start, size);
}

static CUresult host_register(uintptr_t start, size_t size, unsigned int flags)
{
	bool read_only = flags & CU_MEMHOSTREGISTER_READ_ONLY;
	uintptr_t first = align_down(start, page_size());
	uintptr_t last = align_up(start + size, page_size());
	struct registration *registration;
	struct pin *pin = NULL;

	if (!start || start + size <= start || last <= first || (flags & ~KNOWN_FLAGS))
		return CUDA_ERROR_INVALID_VALUE;
	if (registration_find(first, last - first))
		return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
	/* This refuses holes and missing permissions even where nothing can be pinned. */
	if (madvise((void *)first, last - first,
		    read_only ? MADV_POPULATE_READ : MADV_POPULATE_WRITE))
		return CUDA_ERROR_INVALID_VALUE;
	/* io_uring always pins for writing, which is more than READ_ONLY asks. */
	if (pin_create(first, last, &pin) == -EFAULT && !read_only)
		return CUDA_ERROR_INVALID_VALUE;

	registration = xcalloc(sizeof(*registration));
	*registration = (struct registration){ { start, start + size }, pin, read_only };
	ranges_add(&registrations, &registration->range);
	counters.registrations++;
	counters.registered_bytes += size;
	counters.register_calls++;
	counters.unbound_registrations += !pin;
	return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void *p, size_t bytesize, unsigned int Flags)
{
	return CALL(NEED_CONTEXT, host_register((uintptr_t)p, bytesize, Flags));
}

static void registration_free(struct range *range)
{
	struct registration *registration = (struct registration *)range;

	if (registration->pin)
		pin_destroy(registration->pin);
	ranges_remove(&registrations, range);
	counters.registrations--;
	counters.registered_bytes -= range->end - range->start;
	free(registration);
}

static CUresult host_unregister(void *base)
{
	struct range *range = ranges_find(&registrations, (uintptr_t)base, 1);

	if (!range)
		return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
	if (range->start != (uintptr_t)base)
		return CUDA_ERROR_INVALID_VALUE;
	if (queue_uses_range(range, PLACE_PINNED))
		die("cuMemHostUnregister(%p): queued work still needs it; wait first", base);
	registration_free(range);
	return CUDA_SUCCESS;
}

/* Real drivers take this call from a thread with no context. */
CUresult cuMemHostUnregister(void *p)
{
	return CALL(NEED_HEALTH, host_unregister(p));
}

void registration_free_all(void)
{
	for (size_t i = registrations.count; i--;)
		registration_free(registrations.at[i]);
}
