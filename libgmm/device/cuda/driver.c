// SPDX-License-Identifier: MIT
#include <dlfcn.h>
#include <string.h>

#include "device/cuda/driver.h"

static const struct {
	const char *name;
	int version;
	size_t offset;
} calls[] = {
#define ENTRY(name, version) { "cu" #name, version, offsetof(struct driver, name) },
	DRIVER_CALLS(ENTRY)
#undef ENTRY
};

/* An unknown name is a success with a NULL pointer. */
static void *look_up(PFN_cuGetProcAddress_v12000 get, const char *name, int version)
{
	CUdriverProcAddressQueryResult status;
	void *fn = NULL;

	return get(name, &fn, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, &status) ? NULL : fn;
}

int driver_resolve(void *library, struct driver *cu)
{
	PFN_cuGetProcAddress_v12000 get = dlsym(library, "cuGetProcAddress_v2");

	if (!get)
		return fail(-ENODEV, "the driver is older than CUDA 12; upgrade it");
	for (size_t i = 0; i < ARRAY_SIZE(calls); i++) {
		void *fn = look_up(get, calls[i].name, calls[i].version);

		if (!fn)
			return fail(-ENODEV, "the driver lacks %s; upgrade it", calls[i].name);
		memcpy((char *)cu + calls[i].offset, &fn, sizeof(fn));
	}
	cu->FuncGetParamInfo = look_up(get, "cuFuncGetParamInfo", 12040);
	return 0;
}

void driver_word_error(const struct driver *cu, const char *call, CUresult result)
{
	const char *name = NULL, *text = NULL;

	cu->GetErrorName(result, &name);
	cu->GetErrorString(result, &text);
	if (name && text)
		error_set("%s failed: %s (%s)", call, text, name);
	else
		error_set("%s failed with error %d", call, result);
}

/* In any mode but the relaxed one, many calls would ruin another thread's capture. */
CUresult cuda_enter(const struct cuda_device *dev, CUstreamCaptureMode *mode)
{
	CUresult result;

	*mode = CU_STREAM_CAPTURE_MODE_RELAXED;
	result = dev->cu.ThreadExchangeStreamCaptureMode(mode);
	if (result)
		return result;
	result = dev->cu.CtxPushCurrent(dev->context);
	if (result)
		dev->cu.ThreadExchangeStreamCaptureMode(mode);
	return result;
}

void cuda_leave(const struct cuda_device *dev, CUstreamCaptureMode *mode)
{
	CUcontext popped;

	dev->cu.CtxPopCurrent(&popped);
	dev->cu.ThreadExchangeStreamCaptureMode(mode);
}
