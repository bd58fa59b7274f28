// SPDX-License-Identifier: GPL-2.0
/* Finding entry points by name and version. */
#include <cudaTypedefs.h>
#include <string.h>

#include "driver.h"

#define DRIVER_VERSION 13000

/*
 * The double has one ABI of each call: the newest that a 13.0 driver has, on the legacy
 * stream. A lookup that would yield another finds nothing.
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

static const struct entry entries[] = {
	{ PLAIN(cuCtxGetCurrent, 4000) },
	{ PLAIN(cuCtxPopCurrent, 4000) },
	{ PLAIN(cuCtxPushCurrent, 4000) },
	{ PLAIN(cuDeviceGet, 2000) },
	{ PLAIN(cuDeviceGetAttribute, 2000) },
	{ PLAIN(cuDeviceGetCount, 2000) },
	{ PLAIN(cuDeviceGetName, 2000) },
	{ PLAIN(cuDevicePrimaryCtxRelease, 11000) },
	{ PLAIN(cuDevicePrimaryCtxRetain, 7000) },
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
	{ PLAIN(cuGraphCreate, 10000) },
	{ PLAIN(cuGraphDestroy, 10000) },
	{ PLAIN(cuGraphExecDestroy, 10000) },
	{ PLAIN(cuGraphInstantiateWithFlags, 11040) },
	{ ON_STREAM(cuGraphLaunch, 10000) },
	{ PLAIN(cuInit, 2000) },
	{ ON_STREAM(cuLaunchHostFunc, 10000) },
	{ ON_STREAM(cuLaunchKernel, 4000) },
	{ PLAIN(cuMemAlloc, 3020) },
	{ PLAIN(cuMemFree, 3020) },
	{ PLAIN(cuMemHostRegister, 6050) },
	{ PLAIN(cuMemHostUnregister, 4000) },
	{ ON_STREAM(cuMemcpyDtoDAsync, 3020) },
	{ ON_STREAM(cuMemcpyDtoHAsync, 3020) },
	{ ON_STREAM(cuMemcpyHtoDAsync, 3020) },
	{ PLAIN(cuModuleGetFunction, 2000) },
	{ PLAIN(cuModuleLoadData, 2000) },
	{ PLAIN(cuModuleUnload, 2000) },
	{ PLAIN(cuStreamCreate, 2000) },
	{ PLAIN(cuStreamDestroy, 4000) },
	{ ON_STREAM(cuStreamQuery, 2000) },
	{ ON_STREAM(cuStreamSynchronize, 2000) },
	{ ON_STREAM(cuStreamWaitEvent, 3020) },
	{ PLAIN(cuThreadExchangeStreamCaptureMode, 10010) },
};

static const struct entry *entry_find(const char *name)
{
	for (size_t i = 0; i < ARRAY_SIZE(entries); i++)
		if (!strcmp(entries[i].name, name))
			return &entries[i];
	return NULL;
}

bool entry_exists(const char *name)
{
	return entry_find(name) != NULL;
}

static CUresult get_proc_address(const char *name, void **out, int version, cuuint64_t flags,
				 CUdriverProcAddressQueryResult *status)
{
	bool per_thread = flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
	CUdriverProcAddressQueryResult found = CU_GET_PROC_ADDRESS_SUCCESS;
	const struct entry *entry;

	if (!name || !out || version > DRIVER_VERSION ||
	    flags > CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM)
		return CUDA_ERROR_INVALID_VALUE;

	*out = NULL;
	entry = entry_find(name);
	if (!entry || (per_thread && entry->has_per_thread_variant))
		found = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
	else if (version < entry->version)
		found = CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
	else
		*out = entry->function;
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
	return CALL(NEED_NOTHING, put_int(driverVersion, DRIVER_VERSION));
}
