// SPDX-License-Identifier: GPL-2.0
/* Finding entry points by name and version. */
#include <cudaTypedefs.h>
#include <string.h>

#include "driver.h"

/*
 * The double has the ABI of each call that cuda.h 13.0 declares, and any newer one, on the
 * legacy stream. A lookup that would yield another finds nothing. A name's rows are oldest first.
 */
struct entry {
	const char *name;
	void *function;
	int version;
	bool has_per_thread_variant;
};

/* Compiles only if the function has the type that cudaTypedefs.h gives that version. */
#define TYPED(call, abi) _Generic(&(call), PFN_##abi : (void *)(call))
#define PLAIN(call, version) #call, TYPED(call, call##_v##version), version
#define ON_STREAM(call, version) #call, TYPED(call, call##_v##version), version, true
#define SECOND(call, version) #call, TYPED(call##_v2, call##_v##version), version

static const struct entry entries[] = {
	{ PLAIN(cuCtxGetCurrent, 4000) },
	{ PLAIN(cuCtxGetDevice, 2000) },
	{ PLAIN(cuCtxGetId, 12000) },
	{ PLAIN(cuCtxPopCurrent, 4000) },
	{ PLAIN(cuCtxPushCurrent, 4000) },
	{ PLAIN(cuCtxSetCurrent, 4000) },
	{ PLAIN(cuCtxSynchronize, 2000) },
	{ PLAIN(cuDeviceGet, 2000) },
	{ PLAIN(cuDeviceGetAttribute, 2000) },
	{ PLAIN(cuDeviceGetCount, 2000) },
	{ PLAIN(cuDeviceGetName, 2000) },
	{ PLAIN(cuDevicePrimaryCtxGetState, 7000) },
	{ PLAIN(cuDevicePrimaryCtxRelease, 11000) },
	{ PLAIN(cuDevicePrimaryCtxReset, 11000) },
	{ PLAIN(cuDevicePrimaryCtxRetain, 7000) },
	{ PLAIN(cuDeviceTotalMem, 3020) },
	{ PLAIN(cuDriverGetVersion, 2020) },
	{ PLAIN(cuEventCreate, 2000) },
	{ PLAIN(cuEventDestroy, 4000) },
	{ PLAIN(cuEventQuery, 2000) },
	{ ON_STREAM(cuEventRecord, 2000) },
	{ PLAIN(cuEventSynchronize, 2000) },
	{ PLAIN(cuFuncGetParamInfo, 12040) },
	{ PLAIN(cuGetErrorName, 6000) },
	{ PLAIN(cuGetErrorString, 6000) },
	{ PLAIN(cuGetProcAddress, 12000) },
	{ PLAIN(cuGraphAddHostNode, 10000) },
	{ PLAIN(cuGraphAddKernelNode, 12000) },
	{ PLAIN(cuGraphAddMemcpyNode, 10000) },
	{ PLAIN(cuGraphAddMemsetNode, 10000) },
	{ PLAIN(cuGraphCreate, 10000) },
	{ PLAIN(cuGraphDestroy, 10000) },
	{ PLAIN(cuGraphExecDestroy, 10000) },
	{ PLAIN(cuGraphInstantiateWithFlags, 11040) },
	{ ON_STREAM(cuGraphLaunch, 10000) },
	{ PLAIN(cuInit, 2000) },
	{ ON_STREAM(cuLaunchHostFunc, 10000) },
	{ ON_STREAM(cuLaunchKernel, 4000) },
	{ PLAIN(cuMemAddressFree, 10020) },
	{ PLAIN(cuMemAddressReserve, 10020) },
	{ PLAIN(cuMemAlloc, 3020) },
	{ PLAIN(cuMemCreate, 10020) },
	{ PLAIN(cuMemFree, 3020) },
	{ PLAIN(cuMemFreeHost, 2000) },
	{ PLAIN(cuMemGetAccess, 10020) },
	{ PLAIN(cuMemGetAddressRange, 3020) },
	{ PLAIN(cuMemGetAllocationGranularity, 10020) },
	{ PLAIN(cuMemGetInfo, 3020) },
	{ PLAIN(cuMemHostAlloc, 2020) },
	{ PLAIN(cuMemHostGetDevicePointer, 3020) },
	{ PLAIN(cuMemHostGetFlags, 2030) },
	{ PLAIN(cuMemHostRegister, 6050) },
	{ PLAIN(cuMemHostUnregister, 4000) },
	{ PLAIN(cuMemMap, 10020) },
	{ PLAIN(cuMemRelease, 10020) },
	{ PLAIN(cuMemRetainAllocationHandle, 11000) },
	{ PLAIN(cuMemSetAccess, 10020) },
	{ PLAIN(cuMemUnmap, 10020) },
	{ ON_STREAM(cuMemcpyAsync, 4000) },
	{ ON_STREAM(cuMemcpyDtoD, 3020) },
	{ ON_STREAM(cuMemcpyDtoDAsync, 3020) },
	{ ON_STREAM(cuMemcpyDtoH, 3020) },
	{ ON_STREAM(cuMemcpyDtoHAsync, 3020) },
	{ ON_STREAM(cuMemcpyHtoD, 3020) },
	{ ON_STREAM(cuMemcpyHtoDAsync, 3020) },
	{ ON_STREAM(cuMemsetD16Async, 3020) },
	{ ON_STREAM(cuMemsetD32Async, 3020) },
	{ ON_STREAM(cuMemsetD8, 3020) },
	{ ON_STREAM(cuMemsetD8Async, 3020) },
	{ PLAIN(cuModuleGetFunction, 2000) },
	{ PLAIN(cuModuleLoadData, 2000) },
	{ PLAIN(cuModuleUnload, 2000) },
	{ PLAIN(cuPointerGetAttribute, 4000) },
	{ PLAIN(cuPointerGetAttributes, 7000) },
	{ ON_STREAM(cuStreamBeginCapture, 10010) },
	{ PLAIN(cuStreamCreate, 2000) },
	{ PLAIN(cuStreamDestroy, 4000) },
	{ ON_STREAM(cuStreamEndCapture, 10000) },
	{ ON_STREAM(cuStreamGetCtx, 9020) },
	{ ON_STREAM(cuStreamGetFlags, 5050) },
	{ ON_STREAM(cuStreamGetId, 12000) },
	{ ON_STREAM(cuStreamIsCapturing, 10000) },
	{ ON_STREAM(cuStreamQuery, 2000) },
	{ ON_STREAM(cuStreamSynchronize, 2000) },
	{ ON_STREAM(cuStreamWaitEvent, 3020) },
	{ PLAIN(cuThreadExchangeStreamCaptureMode, 10010) },
#if CUDA_VERSION >= 12050
	{ SECOND(cuStreamGetCtx, 12050), true },
#endif
#if CUDA_VERSION >= 13000
	{ SECOND(cuCtxGetDevice, 13000) },
	{ SECOND(cuCtxSynchronize, 13000) },
#endif
};

/* The base name of @symbol, which may have a suffix such as "_v2", or NULL. */
const char *entry_name(const char *symbol)
{
	size_t length = strcspn(symbol, "_");

	for (size_t i = 0; i < ARRAY_SIZE(entries); i++)
		if (!strncmp(entries[i].name, symbol, length) && !entries[i].name[length])
			return entries[i].name;
	return NULL;
}

static CUresult get_proc_address(const char *name, void **out, int version, cuuint64_t flags,
				 CUdriverProcAddressQueryResult *status)
{
	bool per_thread = flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
	CUdriverProcAddressQueryResult found = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;

	if (!name || !out || version > (int)config.driver ||
	    flags > CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM)
		return CUDA_ERROR_INVALID_VALUE;

	*out = NULL;
	for (size_t i = 0; i < ARRAY_SIZE(entries); i++) {
		const struct entry *entry = &entries[i];

		if (strcmp(entry->name, name) != 0 || entry->version > (int)config.driver ||
		    (per_thread && entry->has_per_thread_variant))
			continue;
		if (entry->version <= version)
			*out = entry->function;
		found = *out ? CU_GET_PROC_ADDRESS_SUCCESS :
			       CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
	}
	if (status)
		*status = found;
	return CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char *symbol, void **pfn, int cudaVersion, cuuint64_t flags,
			  CUdriverProcAddressQueryResult *symbolStatus)
{
	return CALL(NEED_NOTHING, get_proc_address(symbol, pfn, cudaVersion, flags, symbolStatus));
}

CUresult cuDriverGetVersion(int *driverVersion)
{
	return CALL(NEED_LITTLE, PUT(driverVersion, (int)config.driver));
}
