// SPDX-License-Identifier: MIT
/* Looks up the driver's entry points, makes our context current, and reports errors. */
#include <dlfcn.h>
#include <string.h>

#include "device/cuda/driver.h"

struct driver_call {
	const char *name;
	int version;
	size_t offset;
};

#define ENTRY(name, version) { "cu" #name, version, offsetof(struct cuda_driver, name) },
#define LATE_CALLS(X)                  \
	X(FuncGetName, 12030)          \
	X(FuncGetParamInfo, 12040)     \
	X(GraphAddDependencies, 12030) \
	X(GraphGetEdges, 12030)        \
	X(StreamGetCaptureInfo, 12030)

static const struct driver_call required[] = { DRIVER_CALLS(ENTRY) };
static const struct driver_call optional[] = { FOREIGN_CALLS(ENTRY) LATE_CALLS(ENTRY) };

/* Returns the name of the first call that the driver lacks, or NULL. */
static const char *resolve(PFN_cuGetProcAddress_v12000 get, const struct driver_call *calls,
			   size_t count, struct cuda_driver *cu)
{
	const char *missing = NULL;

	for (size_t i = 0; i < count; i++) {
		CUdriverProcAddressQueryResult status;
		void *fn = NULL;

		/* For an unknown name the lookup succeeds, with a NULL pointer. */
		if (get(calls[i].name, &fn, calls[i].version, CU_GET_PROC_ADDRESS_LEGACY_STREAM,
			&status))
			fn = NULL;
		if (!fn && !missing)
			missing = calls[i].name;
		memcpy((char *)cu + calls[i].offset, &fn, sizeof(fn));
	}
	return missing;
}

int driver_resolve(void *library, struct cuda_driver *cu)
{
	PFN_cuGetProcAddress_v12000 get = dlsym(library, "cuGetProcAddress_v2");
	const char *missing;

	if (!get)
		return fail(-ENODEV, "the driver is older than CUDA 12; upgrade it");
	missing = resolve(get, required, ARRAY_SIZE(required), cu);
	if (missing)
		return fail(-ENODEV, "the driver lacks %s; upgrade it", missing);
	cu->missing = resolve(get, optional, ARRAY_SIZE(optional), cu);
	return 0;
}

static bool is_sticky(CUresult result)
{
	switch ((int)result) {
	case CUDA_ERROR_DEINITIALIZED:
	case 226: /* CUDA_ERROR_CONTAINED, which older toolkits do not name */
	case CUDA_ERROR_ILLEGAL_ADDRESS:
	case CUDA_ERROR_LAUNCH_TIMEOUT:
	case CUDA_ERROR_CONTEXT_IS_DESTROYED:
	case CUDA_ERROR_ASSERT:
	case CUDA_ERROR_HARDWARE_STACK_ERROR ... CUDA_ERROR_LAUNCH_FAILED:
	case 721: /* CUDA_ERROR_TENSOR_MEMORY_LEAK, likewise */
	case CUDA_ERROR_MPS_CLIENT_TERMINATED:
	case CUDA_ERROR_EXTERNAL_DEVICE:
		return true;
	default:
		return false;
	}
}

void cuda_note_fault(struct cuda_device *dev, const char *call, CUresult result)
{
	if (likely(!is_sticky(result)))
		return;
	spin_lock(&dev->fault_lock);
	if (!load_relaxed(&dev->fault)) {
		dev->fault_call = call;
		store_release(&dev->fault, result);
	}
	spin_unlock(&dev->fault_lock);
}

static void format_error(const struct cuda_driver *cu, const char *call, CUresult result)
{
	const char *name = NULL, *text = NULL;

	cu->GetErrorName(result, &name);
	cu->GetErrorString(result, &text);
	if (name && text)
		error_set("%s failed: %s (%s)", call, text, name);
	else
		error_set("%s failed with error %d", call, result);
}

int cuda_fault(struct device *device)
{
	struct cuda_device *dev = to_cuda(device);
	CUresult fault = load_acquire(&dev->fault);

	if (likely(!fault))
		return 0;
	if (fault == CUDA_ERROR_CONTEXT_IS_DESTROYED)
		return fail(-EIO,
			    "other code in this process has reset %s, and all that was on it is "
			    "lost; open a new context",
			    device->name);
	format_error(&dev->cu, dev->fault_call, fault);
	return fail_in(-EIO, "work on %s has faulted, and this process cannot use it again",
		       device->name);
}

/* After a sticky error, reports that error instead: later failures are only its consequences. */
void driver_set_error(struct cuda_device *dev, const char *call, CUresult result)
{
	if (!cuda_fault(&dev->base))
		format_error(&dev->cu, call, result);
}

/* After a reset our handles and addresses may belong to other code, so none is used again. */
static CUresult push_context(struct cuda_device *dev)
{
	unsigned long long id;
	CUresult result = dev->cu.CtxGetId(dev->context, &id);

	if (!result && id != dev->context_id)
		result = CUDA_ERROR_CONTEXT_IS_DESTROYED;
	return result ? result : dev->cu.CtxPushCurrent(dev->context);
}

/* Unless the capture mode is relaxed, many calls would invalidate another thread's capture. */
CUresult cuda_enter(struct cuda_device *dev, struct cuda_scope *scope)
{
	CUresult result;

	scope->mode = CU_STREAM_CAPTURE_MODE_RELAXED;
	result = dev->cu.ThreadExchangeStreamCaptureMode(&scope->mode);
	if (result || !scope->in_context)
		return result;
	result = push_context(dev);
	if (result) {
		scope->in_context = false;
		cuda_leave(dev, scope);
	}
	return result;
}

void cuda_leave(struct cuda_device *dev, struct cuda_scope *scope)
{
	CUcontext popped;

	if (scope->in_context)
		(void)cuda_retry_once(dev->cu.CtxPopCurrent(&popped));
	(void)cuda_retry_once(dev->cu.ThreadExchangeStreamCaptureMode(&scope->mode));
}
