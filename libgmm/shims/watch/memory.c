// SPDX-License-Identifier: MIT
/* The calls that pin and unpin host memory. */
#include "watch.h"

static CUresult on_register(typeof(cuMemHostRegister) *next, void *addr, size_t size,
			    unsigned int flags)
{
	struct pin *pin = pin_create(addr, size, flags, false);
	CUresult result = next(addr, size, flags);

	if (result && !pins_are_valid() && pins_explain_conflict(result, (uintptr_t)addr, size))
		result = next(addr, size, flags);
	return pin_add(pin, "cuMemHostRegister", result);
}

static CUresult on_unregister(typeof(cuMemHostUnregister) *next, void *addr)
{
	return pin_release(next, addr, false);
}

static CUresult allocated(CUresult result, void *const *addr, size_t size)
{
	return result ?: pin_add(pin_create(*addr, size, 0, true), "cuMemHostAlloc", result);
}

static bool was_blocked(CUresult result, size_t size)
{
	return result == CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED &&
	       pins_explain_failed_alloc(size);
}

static CUresult on_host_alloc(typeof(cuMemHostAlloc) *next, void **addr, size_t size,
			      unsigned int flags)
{
	CUresult result = next(addr, size, flags);

	return allocated(was_blocked(result, size) ? next(addr, size, flags) : result, addr, size);
}

static CUresult on_alloc_host(typeof(cuMemAllocHost) *next, void **addr, size_t size)
{
	CUresult result = next(addr, size);

	return allocated(was_blocked(result, size) ? next(addr, size) : result, addr, size);
}

static CUresult on_free(typeof(cuMemFreeHost) *next, void *addr)
{
	return pin_release(next, addr, true);
}

static CUresult on_destroy(typeof(cuCtxDestroy) *next, CUcontext context)
{
	CUresult result = next(context);

	if (!result)
		pins_drop_context(context);
	return result;
}

static bool is_active(CUdevice device)
{
	unsigned int flags;
	int active;

	return !DRIVER(cuDevicePrimaryCtxGetState, device, &flags, &active) && active;
}

/* Returns NULL unless the primary context exists, and may have pins. */
static CUcontext find_primary(CUdevice device)
{
	CUcontext context = NULL;

	if (pins_exist() && is_active(device) &&
	    !DRIVER(cuDevicePrimaryCtxRetain, &context, device))
		DRIVER(cuDevicePrimaryCtxRelease, device);
	return context;
}

static CUresult on_release(typeof(cuDevicePrimaryCtxRelease) *next, CUdevice device)
{
	CUcontext context = find_primary(device);
	CUresult result = next(device);

	if (context && !result && !is_active(device))
		pins_drop_context(context);
	return result;
}

static CUresult on_reset(typeof(cuDevicePrimaryCtxReset) *next, CUdevice device)
{
	CUcontext context = find_primary(device);
	CUresult result = next(device);

	if (context && !result)
		pins_drop_context(context);
	return result;
}

/* clang-format off */
#define CALLS(X) \
	X(MemHostRegister, 4000, on_register, (addr, size, flags), \
	  void *addr, size_t size, unsigned int flags) \
	X(MemHostRegister_v2, 6050, on_register, (addr, size, flags), \
	  void *addr, size_t size, unsigned int flags) \
	X(MemHostUnregister, 4000, on_unregister, (addr), void *addr) \
	X(MemHostAlloc, 2020, on_host_alloc, (addr, size, flags), \
	  void **addr, size_t size, unsigned int flags) \
	X(MemAllocHost_v2, 3020, on_alloc_host, (addr, size), void **addr, size_t size) \
	X(MemFreeHost, 2000, on_free, (addr), void *addr) \
	X(CtxDestroy_v2, 4000, on_destroy, (context), CUcontext context) \
	X(DevicePrimaryCtxRelease, 7000, on_release, (device), CUdevice device) \
	X(DevicePrimaryCtxRelease_v2, 11000, on_release, (device), CUdevice device) \
	X(DevicePrimaryCtxReset, 7000, on_reset, (device), CUdevice device) \
	X(DevicePrimaryCtxReset_v2, 11000, on_reset, (device), CUdevice device)
/* clang-format on */

INTERCEPT_TABLE(memory_calls, CALLS);

const struct intercepted *const intercept_tables[] = { memory_calls, capture_calls, copy_calls,
						       graph_calls, NULL };

void intercept_lost(const char *name)
{
	report_warning("%s is not checked: it is newer than this gmm's CUDA toolkit, or too many "
		       "libraries intercept it",
		       name);
}
