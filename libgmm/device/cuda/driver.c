// SPDX-License-Identifier: MIT
#include <dlfcn.h>
#include <string.h>

#include "device/cuda/driver.h"

struct call {
	const char *name;
	int version;
	size_t offset;
};

#define ENTRY(name, version) { "cu" #name, version, offsetof(struct driver, name) },
#define LATE_CALLS(X)                  \
	X(FuncGetName, 12030)          \
	X(FuncGetParamInfo, 12040)     \
	X(GraphAddDependencies, 12030) \
	X(GraphGetEdges, 12030)        \
	X(StreamGetCaptureInfo, 12030)

static const struct call needed[] = { DRIVER_CALLS(ENTRY) };
static const struct call optional[] = { FOREIGN_CALLS(ENTRY) LATE_CALLS(ENTRY) };

/* An unknown name is a success with a NULL pointer. */
static void *look_up(PFN_cuGetProcAddress_v12000 get, const char *name, int version)
{
	CUdriverProcAddressQueryResult status;
	void *fn = NULL;

	return get(name, &fn, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, &status) ? NULL : fn;
}

/* Returns the name of one that the driver lacks, or NULL. */
static const char *resolve(PFN_cuGetProcAddress_v12000 get, const struct call *calls, size_t count,
			   struct driver *cu)
{
	const char *lacks = NULL;

	for (size_t i = 0; i < count; i++) {
		void *fn = look_up(get, calls[i].name, calls[i].version);

		if (!fn && !lacks)
			lacks = calls[i].name;
		memcpy((char *)cu + calls[i].offset, &fn, sizeof(fn));
	}
	return lacks;
}

int driver_resolve(void *library, struct driver *cu)
{
	PFN_cuGetProcAddress_v12000 get = dlsym(library, "cuGetProcAddress_v2");
	const char *lacks;

	if (!get)
		return fail(-ENODEV, "the driver is older than CUDA 12; upgrade it");
	lacks = resolve(get, needed, ARRAY_SIZE(needed), cu);
	if (lacks)
		return fail(-ENODEV, "the driver lacks %s; upgrade it", lacks);
	cu->lacks = resolve(get, optional, ARRAY_SIZE(optional), cu);
	return 0;
}

static bool ruins_context(CUresult result)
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

CUresult cuda_note(struct cuda_device *dev, const char *call, CUresult result)
{
	if (likely(!ruins_context(result)))
		return result;
	spin_lock(&dev->fault_lock);
	if (!load_relaxed(&dev->fault)) {
		dev->fault_call = call;
		store_release(&dev->fault, result);
	}
	spin_unlock(&dev->fault_lock);
	return result;
}

static void word(const struct driver *cu, const char *call, CUresult result)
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
		return fail(
			-EIO,
			"other code in this process has reset %s, and all that was on it is lost; "
			"open a new context",
			device->name);
	word(&dev->cu, dev->fault_call, fault);
	return fail_in(-EIO, "work on %s has faulted, and this process cannot use it again",
		       device->name);
}

/* Whatever fails after a fault is only its consequence. */
void driver_word_error(struct cuda_device *dev, const char *call, CUresult result)
{
	if (!cuda_fault(&dev->base))
		word(&dev->cu, call, result);
}

/* After a reset our handles and addresses may be somebody else's, so none is used again. */
static CUresult push_context(struct cuda_device *dev)
{
	unsigned long long id;
	CUresult result = dev->cu.CtxGetId(dev->context, &id);

	if (!result && id != dev->context_id)
		result = CUDA_ERROR_CONTEXT_IS_DESTROYED;
	return result ? result : dev->cu.CtxPushCurrent(dev->context);
}

/* In any mode but the relaxed one, many calls would ruin another thread's capture. */
CUresult cuda_enter(struct cuda_device *dev, struct visit *visit)
{
	CUresult result;

	visit->mode = CU_STREAM_CAPTURE_MODE_RELAXED;
	result = dev->cu.ThreadExchangeStreamCaptureMode(&visit->mode);
	if (result || !visit->in_context)
		return result;
	result = push_context(dev);
	if (result) {
		visit->in_context = false;
		cuda_leave(dev, visit);
	}
	return result;
}

void cuda_leave(struct cuda_device *dev, struct visit *visit)
{
	CUcontext popped;

	if (visit->in_context)
		(void)cuda_insist(dev->cu.CtxPopCurrent(&popped));
	(void)cuda_insist(dev->cu.ThreadExchangeStreamCaptureMode(&visit->mode));
}
