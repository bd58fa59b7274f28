// SPDX-License-Identifier: GPL-2.0
/*
 * Pinned host memory. A registration covers the bytes that the client named, but it pins whole
 * pages. Memory from cuMemHostAlloc() is listed with the registrations, and needs no pin because
 * its mapping is the double's.
 */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "memory.h"
#include "work.h"

#define REGISTER_FLAGS \
	(CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP | CU_MEMHOSTREGISTER_READ_ONLY)
#define ALLOC_FLAGS \
	(CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED)
/* The size limit of one registration, from driver 13.0 on. */
#define SIZE_LIMIT (512UL << 30)

static struct ranges registrations;

/* Returns the lowest registration that overlaps the range, or NULL. */
const struct registration *registration_find(uintptr_t start, size_t size)
{
	return (struct registration *)ranges_find(&registrations, start, size);
}

/* Returns the device address for the host's @address. */
uintptr_t registration_alias(const struct registration *registration, uintptr_t address)
{
	bool same =
		config.host_pointer || (registration->allocated && !registration->write_combined);

	return same ? address : address | ALIAS;
}

/* Returns the host address for the device's @address, or 0 if it maps no host memory. */
uintptr_t registration_unalias(uintptr_t address)
{
	uintptr_t host = address & ~ALIAS;
	const struct registration *registration = registration_find(host, 1);

	return registration && registration_alias(registration, host) == address ? host : 0;
}

static struct registration *registration_new(uintptr_t start, size_t size)
{
	struct registration *registration = xcalloc(sizeof(*registration));

	registration->range = (struct range){ start, start + size };
	registration->context = context_current();
	registration->block_id = memory_tick();
	ranges_add(&registrations, &registration->range);
	return registration;
}

static CUresult conflict_check(uintptr_t start, uintptr_t end)
{
	const struct registration *other = registration_find(start, end - start);

	if (!other)
		return CUDA_SUCCESS;
	return other->allocated ? CUDA_ERROR_INVALID_VALUE :
				  CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
}

/* Succeeds without a pin if only io_uring, and not a real driver, would be refused one. */
static CUresult pin_pages(uintptr_t first, uintptr_t last, bool read_only, struct pin **pin)
{
	/* This refuses holes and missing permissions even where nothing can be pinned. */
	if (madvise((void *)first, last - first,
		    read_only ? MADV_POPULATE_READ : MADV_POPULATE_WRITE))
		return errno == ENOMEM && config.hole_os_error ? CUDA_ERROR_OPERATING_SYSTEM :
								 CUDA_ERROR_INVALID_VALUE;
	/* io_uring always pins for writing, which is more than READ_ONLY asks. */
	if (pin_create(first, last, pin) == -EFAULT && !read_only && !config.pin_files)
		return CUDA_ERROR_INVALID_VALUE;
	if (*pin && config.registration_follows) {
		pin_destroy(*pin);
		*pin = NULL;
	}
	return CUDA_SUCCESS;
}

static CUresult host_register(uintptr_t start, size_t size, unsigned int flags)
{
	bool read_only = flags & CU_MEMHOSTREGISTER_READ_ONLY;
	uintptr_t first = align_down(start, page_size());
	uintptr_t last = align_up(start + size, page_size());
	struct registration *registration;
	struct pin *pin = NULL;
	CUresult result;

	if (config.no_register || (read_only && config.no_read_only))
		return CUDA_ERROR_NOT_SUPPORTED;
	if (!start || start + size <= start || last <= first || (flags & ~REGISTER_FLAGS) ||
	    (size >= SIZE_LIMIT && config.driver >= 13000))
		return CUDA_ERROR_INVALID_VALUE;
	result = config.shared_pages ? conflict_check(start, start + size) :
				       conflict_check(first, last);
	result = result ?: pin_pages(first, last, read_only, &pin);
	if (result)
		return result;

	registration = registration_new(start, size);
	registration->pin = pin;
	registration->read_only = read_only;
	registration->portable = flags & CU_MEMHOSTREGISTER_PORTABLE;
	if (config.host_buffer_id)
		registration->buffer_id = buffer_ids_take(1);
	counters.registrations++;
	counters.registered_bytes += size;
	counters.register_calls++;
	counters.unbound_registrations += !pin;
	return CUDA_SUCCESS;
}

static CUresult before_register(void)
{
	return capture_check_unsafe() ?: queue_drain_if(config.register_waits);
}

CUresult cuMemHostRegister(void *p, size_t bytesize, unsigned int Flags)
{
	return CALL(NEED_CONTEXT,
		    before_register() ?: host_register((uintptr_t)p, bytesize, Flags));
}

static void registration_free(struct registration *registration)
{
	size_t size = registration->range.end - registration->range.start;

	if (registration->pin)
		pin_destroy(registration->pin);
	if (registration->allocated) {
		munmap((void *)registration->range.start, size);
		counters.host_allocations--;
	} else {
		counters.registrations--;
		counters.registered_bytes -= size;
	}
	ranges_remove(&registrations, &registration->range);
	free(registration);
}

static CUresult host_free(const char *call, void *base, bool allocated)
{
	struct range *range = ranges_find(&registrations, (uintptr_t)base, 1);
	struct registration *registration = (struct registration *)range;

	if (!range)
		return allocated ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
	if (range->start != (uintptr_t)base || registration->allocated != allocated)
		return CUDA_ERROR_INVALID_VALUE;
	if (queue_uses_range(range, PLACE_PINNED))
		die("%s(%p): queued work still needs it; wait first", call, base);
	registration_free(registration);
	return CUDA_SUCCESS;
}

static CUresult before_unregister(void)
{
	return capture_check_maybe_unsafe() ?: queue_drain_if(config.register_waits);
}

/* Real drivers take this call from a thread with no context. */
CUresult cuMemHostUnregister(void *p)
{
	return CALL(NEED_NO_FAULT, before_unregister() ?: host_free(__func__, p, false));
}

static CUresult host_alloc(void **out, size_t size, unsigned int flags)
{
	struct registration *registration;
	void *memory;

	if (!out || (flags & ~ALLOC_FLAGS))
		return CUDA_ERROR_INVALID_VALUE;
	if (!size)
		return PUT(out, NULL);
	memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	if (memory == MAP_FAILED)
		return CUDA_ERROR_OUT_OF_MEMORY;
	/* The address is that of memory which the client unmapped while it was registered. */
	if (registration_find((uintptr_t)memory, size)) {
		munmap(memory, size);
		return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
	}
	if (!config.host_alloc_zeroed)
		memset(memory, JUNK, size);
	if (!config.host_alloc_inherited)
		madvise(memory, size, MADV_DONTFORK);

	registration = registration_new((uintptr_t)memory, size);
	registration->buffer_id = buffer_ids_take(1);
	registration->allocated = true;
	registration->portable = flags & CU_MEMHOSTALLOC_PORTABLE;
	registration->write_combined = flags & CU_MEMHOSTALLOC_WRITECOMBINED;
	counters.host_allocations++;
	*out = memory;
	return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **pp, size_t bytesize, unsigned int Flags)
{
	return CALL(NEED_CONTEXT, capture_check_unsafe() ?: host_alloc(pp, bytesize, Flags));
}

CUresult cuMemFreeHost(void *p)
{
	return CALL(NEED_CONTEXT, before_free() ?: p ? host_free(__func__, p, true) : CUDA_SUCCESS);
}

static CUresult get_flags(unsigned int *out, const struct registration *registration)
{
	if (!out || !registration)
		return CUDA_ERROR_INVALID_VALUE;
	*out = CU_MEMHOSTALLOC_DEVICEMAP;
	if (registration->portable)
		*out |= CU_MEMHOSTALLOC_PORTABLE;
	if (registration->write_combined)
		*out |= CU_MEMHOSTALLOC_WRITECOMBINED;
	return CUDA_SUCCESS;
}

CUresult cuMemHostGetFlags(unsigned int *pFlags, void *p)
{
	return CALL(NEED_CONTEXT, get_flags(pFlags, registration_find((uintptr_t)p, 1)));
}

static CUresult get_device_pointer(CUdeviceptr *out, uintptr_t address, unsigned int flags)
{
	const struct registration *registration = registration_find(address, 1);

	if (!registration || flags)
		return CUDA_ERROR_INVALID_VALUE;
	return PUT(out, registration_alias(registration, address));
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *pdptr, void *p, unsigned int Flags)
{
	return CALL(NEED_CONTEXT, get_device_pointer(pdptr, (uintptr_t)p, Flags));
}

void registration_free_all(CUcontext context)
{
	for (size_t i = registrations.count; i--;) {
		struct registration *registration = (struct registration *)registrations.at[i];

		if (registration->context == context)
			registration_free(registration);
	}
}
