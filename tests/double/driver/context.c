// SPDX-License-Identifier: GPL-2.0
/* The one device, its primary context, and each thread's view of it. */
#include <limits.h>
#include <stdio.h>

#include "driver.h"

#define ATTRIBUTE(name, value)                    \
	{                                         \
		CU_DEVICE_ATTRIBUTE_##name, value \
	}

static const struct {
	CUdevice_attribute attribute;
	int value;
} attributes[] = {
	ATTRIBUTE(MAX_THREADS_PER_BLOCK, MAX_BLOCK_THREADS),
	ATTRIBUTE(MAX_BLOCK_DIM_X, MAX_BLOCK_THREADS),
	ATTRIBUTE(MAX_BLOCK_DIM_Y, MAX_BLOCK_THREADS),
	ATTRIBUTE(MAX_BLOCK_DIM_Z, MAX_BLOCK_Z),
	ATTRIBUTE(MAX_GRID_DIM_X, INT_MAX),
	ATTRIBUTE(MAX_GRID_DIM_Y, MAX_GRID_YZ),
	ATTRIBUTE(MAX_GRID_DIM_Z, MAX_GRID_YZ),
	ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK, MAX_SHARED_BYTES),
	ATTRIBUTE(WARP_SIZE, 32),
	/* Few, so that a grid sized from them strides even over a small tensor. */
	ATTRIBUTE(MULTIPROCESSOR_COUNT, 6),
	ATTRIBUTE(MAX_THREADS_PER_MULTIPROCESSOR, 2048),
	ATTRIBUTE(MAX_BLOCKS_PER_MULTIPROCESSOR, 32),
	ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR, COMPUTE_CAPABILITY / 10),
	ATTRIBUTE(COMPUTE_CAPABILITY_MINOR, COMPUTE_CAPABILITY % 10),
	ATTRIBUTE(COMPUTE_MODE, CU_COMPUTEMODE_DEFAULT),
	ATTRIBUTE(INTEGRATED, 0),
	ATTRIBUTE(UNIFIED_ADDRESSING, 1),
	ATTRIBUTE(HOST_REGISTER_SUPPORTED, 1),
	ATTRIBUTE(READ_ONLY_HOST_REGISTER_SUPPORTED, 1),
	ATTRIBUTE(CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, 0),
	ATTRIBUTE(PAGEABLE_MEMORY_ACCESS, 0),
	ATTRIBUTE(PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES, 0),
	ATTRIBUTE(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 0),
	ATTRIBUTE(MEMORY_POOLS_SUPPORTED, 0),
};

static struct CUctx_st {
	char unused;
} primary;

/* With only one context to push, a thread's stack is its depth. */
static _Thread_local unsigned int depth;
static _Thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

bool context_is_primary(CUcontext context)
{
	return context == &primary;
}

CUresult context_check(void)
{
	if (!depth)
		return CUDA_ERROR_INVALID_CONTEXT;
	return counters.context_refs ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

static CUresult device_check(CUdevice device)
{
	return device ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count)
{
	return CALL(NEED_INIT, put_int(count, 1));
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
	return CALL(NEED_INIT, device_check(ordinal) ?: put_int(device, ordinal));
}

static CUresult get_name(char *name, int size)
{
	if (!name || size <= 0)
		return CUDA_ERROR_INVALID_VALUE;
	snprintf(name, (size_t)size, "CUDA test double");
	return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int len, CUdevice dev)
{
	return CALL(NEED_INIT, device_check(dev) ?: get_name(name, len));
}

static CUresult get_attribute(int *out, CUdevice_attribute attribute)
{
	if (attribute < 1 || attribute >= CU_DEVICE_ATTRIBUTE_MAX)
		return CUDA_ERROR_INVALID_VALUE;
	for (size_t i = 0; i < ARRAY_SIZE(attributes); i++)
		if (attributes[i].attribute == attribute)
			return put_int(out, attributes[i].value);
	die("device attribute %d is not modelled; add it to " __FILE__, attribute);
}

CUresult cuDeviceGetAttribute(int *pi, CUdevice_attribute attrib, CUdevice dev)
{
	return CALL(NEED_INIT, device_check(dev) ?: get_attribute(pi, attrib));
}

static CUresult retain(CUcontext *out)
{
	if (!out)
		return CUDA_ERROR_INVALID_VALUE;
	counters.context_refs++;
	*out = &primary;
	return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev)
{
	return CALL(NEED_HEALTH, device_check(dev) ?: retain(pctx));
}

static CUresult release(void)
{
	/* Draining drops the lock, so the count is looked at afresh. */
	if (counters.context_refs == 1)
		queue_drain();
	if (!counters.context_refs)
		return CUDA_ERROR_INVALID_CONTEXT;
	if (--counters.context_refs)
		return CUDA_SUCCESS;

	counters.leaked += counters.objects + counters.allocations + counters.registrations;
	handle_free_all();
	memory_free_all();
	registration_free_all();
	return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice dev)
{
	return CALL(NEED_INIT, device_check(dev) ?: release());
}

static CUresult push(CUcontext context)
{
	if (!context_is_primary(context))
		return CUDA_ERROR_INVALID_CONTEXT;
	depth++;
	return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext ctx)
{
	return CALL(NEED_INIT, push(ctx));
}

static CUresult pop(CUcontext *out)
{
	if (!depth)
		return CUDA_ERROR_INVALID_CONTEXT;
	depth--;
	if (out)
		*out = &primary;
	return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *pctx)
{
	return CALL(NEED_INIT, pop(pctx));
}

static CUresult get_current(CUcontext *out)
{
	if (!out)
		return CUDA_ERROR_INVALID_VALUE;
	*out = depth ? &primary : NULL;
	return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *pctx)
{
	return CALL(NEED_INIT, get_current(pctx));
}

static CUresult exchange_capture_mode(CUstreamCaptureMode *mode)
{
	CUstreamCaptureMode old = capture_mode;

	if (!mode || *mode > CU_STREAM_CAPTURE_MODE_RELAXED)
		return CUDA_ERROR_INVALID_VALUE;
	capture_mode = *mode;
	*mode = old;
	return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
	return CALL(NEED_INIT, exchange_capture_mode(mode));
}
