// SPDX-License-Identifier: GPL-2.0
/*
 * cuGetProcAddress(): finding entry points by name and version. The double implements the ABI of
 * each call that cuda.h declares, any newer one, and the few older ones in driver.h. A lookup of
 * any other ABI finds nothing.
 */
#include <cudaTypedefs.h>
#include <string.h>

#include "driver.h"

#define PLAIN(call, version) #call, TYPED(call, call##_v##version), version
#define SECOND(call, version) #call, TYPED(call##_v2, call##_v##version), version
#define THIRD(call, version) #call, TYPED(call##_v3, call##_v##version), version

static const struct entry entries[] = {
	{ PLAIN(cuCtxEnablePeerAccess, 4000) },
	{ PLAIN(cuCtxGetCurrent, 4000) },
	{ PLAIN(cuCtxGetDevice, 2000) },
	{ PLAIN(cuCtxGetId, 12000) },
	{ PLAIN(cuCtxPopCurrent, 4000) },
	{ PLAIN(cuCtxPushCurrent, 4000) },
	{ PLAIN(cuCtxSetCurrent, 4000) },
	{ PLAIN(cuCtxSynchronize, 2000) },
	{ PLAIN(cuDeviceCanAccessPeer, 4000) },
	{ PLAIN(cuDeviceGet, 2000) },
	{ PLAIN(cuDeviceGetAttribute, 2000) },
	{ PLAIN(cuDeviceGetCount, 2000) },
	{ PLAIN(cuDeviceGetName, 2000) },
	{ SECOND(cuDeviceGetUuid, 11040) },
	{ PLAIN(cuDevicePrimaryCtxGetState, 7000) },
	{ PLAIN(cuDevicePrimaryCtxRelease, 11000) },
	{ PLAIN(cuDevicePrimaryCtxReset, 11000) },
	{ PLAIN(cuDevicePrimaryCtxRetain, 7000) },
	{ PLAIN(cuDeviceTotalMem, 3020) },
	{ PLAIN(cuDriverGetVersion, 2020) },
	{ PLAIN(cuEventCreate, 2000) },
	{ PLAIN(cuEventDestroy, 4000) },
	{ PLAIN(cuEventQuery, 2000) },
	{ PLAIN(cuEventRecord, 2000) },
	{ PLAIN(cuEventRecordWithFlags, 11010) },
	{ PLAIN(cuEventSynchronize, 2000) },
	{ PLAIN(cuFuncGetAttribute, 2020) },
	{ PLAIN(cuFuncGetModule, 11000) },
	{ PLAIN(cuFuncGetName, 12030) },
	{ PLAIN(cuFuncGetParamInfo, 12040) },
	{ PLAIN(cuFuncSetAttribute, 9000) },
	{ PLAIN(cuGetErrorName, 6000) },
	{ PLAIN(cuGetErrorString, 6000) },
	{ PLAIN(cuGetProcAddress, 11030) },
	{ SECOND(cuGetProcAddress, 12000) },
	{ PLAIN(cuGraphAddChildGraphNode, 10000) },
	{ PLAIN(cuGraphAddDependencies, 10000) },
	{ SECOND(cuGraphAddDependencies, 12030) },
	{ PLAIN(cuGraphAddEmptyNode, 10000) },
	{ PLAIN(cuGraphAddEventRecordNode, 11010) },
	{ PLAIN(cuGraphAddEventWaitNode, 11010) },
	{ PLAIN(cuGraphAddHostNode, 10000) },
	{ PLAIN(cuGraphAddKernelNode, 12000) },
	{ PLAIN(cuGraphAddMemAllocNode, 11040) },
	{ PLAIN(cuGraphAddMemFreeNode, 11040) },
	{ PLAIN(cuGraphAddMemcpyNode, 10000) },
	{ PLAIN(cuGraphAddMemsetNode, 10000) },
	{ PLAIN(cuGraphChildGraphNodeGetGraph, 10000) },
	{ PLAIN(cuGraphClone, 10000) },
	{ PLAIN(cuGraphCreate, 10000) },
	{ PLAIN(cuGraphDestroy, 10000) },
	{ PLAIN(cuGraphExecDestroy, 10000) },
	{ PLAIN(cuGraphExecGetFlags, 12000) },
	{ PLAIN(cuGraphExecUpdate, 12000) },
	{ PLAIN(cuGraphGetEdges, 10000) },
	{ SECOND(cuGraphGetEdges, 12030) },
	{ PLAIN(cuGraphGetNodes, 10000) },
	{ PLAIN(cuGraphInstantiateWithFlags, 11040) },
	{ PLAIN(cuGraphKernelNodeGetAttribute, 11000) },
	{ PLAIN(cuGraphKernelNodeGetParams, 12000) },
	{ PLAIN(cuGraphKernelNodeSetAttribute, 11000) },
	{ PLAIN(cuGraphKernelNodeSetParams, 12000) },
	{ PLAIN(cuGraphLaunch, 10000) },
	{ PLAIN(cuGraphMemcpyNodeGetParams, 10000) },
	{ PLAIN(cuGraphMemcpyNodeSetParams, 10000) },
	{ PLAIN(cuGraphMemsetNodeGetParams, 10000) },
	{ PLAIN(cuGraphMemsetNodeSetParams, 10000) },
	{ PLAIN(cuGraphNodeFindInClone, 10000) },
	{ SECOND(cuGraphNodeGetDependencies, 12030) },
	{ PLAIN(cuGraphNodeGetType, 10000) },
	{ PLAIN(cuInit, 2000) },
	{ PLAIN(cuKernelGetAttribute, 12000) },
	{ PLAIN(cuKernelGetFunction, 12000) },
	{ PLAIN(cuKernelGetName, 12030) },
	{ PLAIN(cuKernelGetParamInfo, 12040) },
	{ PLAIN(cuKernelSetAttribute, 12000) },
	{ PLAIN(cuLaunchHostFunc, 10000) },
	{ PLAIN(cuLaunchKernel, 4000) },
	{ PLAIN(cuLaunchKernelEx, 11060) },
	{ PLAIN(cuLibraryGetKernel, 12000) },
	{ PLAIN(cuLibraryGetModule, 12000) },
	{ PLAIN(cuLibraryLoadData, 12000) },
	{ PLAIN(cuLibraryLoadFromFile, 12000) },
	{ PLAIN(cuLibraryUnload, 12000) },
	{ PLAIN(cuMemAddressFree, 10020) },
	{ PLAIN(cuMemAddressReserve, 10020) },
	{ PLAIN(cuMemAlloc, 3020) },
	{ PLAIN(cuMemCreate, 10020) },
	{ PLAIN(cuMemExportToShareableHandle, 10020) },
	{ PLAIN(cuMemFree, 3020) },
	{ PLAIN(cuMemFreeHost, 2000) },
	{ PLAIN(cuMemGetAccess, 10020) },
	{ PLAIN(cuMemGetAddressRange, 3020) },
	{ PLAIN(cuMemGetAllocationGranularity, 10020) },
	{ PLAIN(cuMemGetAllocationPropertiesFromHandle, 10020) },
	{ PLAIN(cuMemGetInfo, 3020) },
	{ PLAIN(cuMemHostAlloc, 2020) },
	{ PLAIN(cuMemHostGetDevicePointer, 3020) },
	{ PLAIN(cuMemHostGetFlags, 2030) },
	{ PLAIN(cuMemHostRegister, 6050) },
	{ PLAIN(cuMemHostUnregister, 4000) },
	{ PLAIN(cuMemImportFromShareableHandle, 10020) },
	{ PLAIN(cuMemMap, 10020) },
	{ PLAIN(cuMemRelease, 10020) },
	{ PLAIN(cuMemRetainAllocationHandle, 11000) },
	{ PLAIN(cuMemSetAccess, 10020) },
	{ PLAIN(cuMemUnmap, 10020) },
	{ PLAIN(cuMemcpy3DAsync, 3020) },
	{ PLAIN(cuMemcpyAsync, 4000) },
	{ PLAIN(cuMemcpyDtoD, 3020) },
	{ PLAIN(cuMemcpyDtoDAsync, 3020) },
	{ PLAIN(cuMemcpyDtoH, 3020) },
	{ PLAIN(cuMemcpyDtoHAsync, 3020) },
	{ PLAIN(cuMemcpyHtoD, 3020) },
	{ PLAIN(cuMemcpyHtoDAsync, 3020) },
	{ PLAIN(cuMemcpyPeerAsync, 4000) },
	{ PLAIN(cuMemsetD16Async, 3020) },
	{ PLAIN(cuMemsetD32Async, 3020) },
	{ PLAIN(cuMemsetD8, 3020) },
	{ PLAIN(cuMemsetD8Async, 3020) },
	{ PLAIN(cuModuleGetFunction, 2000) },
	{ PLAIN(cuModuleLoad, 2000) },
	{ PLAIN(cuModuleLoadData, 2000) },
	{ PLAIN(cuModuleLoadDataEx, 2010) },
	{ PLAIN(cuModuleLoadFatBinary, 2000) },
	{ PLAIN(cuModuleUnload, 2000) },
	{ PLAIN(cuPointerGetAttribute, 4000) },
	{ PLAIN(cuPointerGetAttributes, 7000) },
	{ PLAIN(cuStreamBeginCapture, 10010) },
	{ PLAIN(cuStreamCreate, 2000) },
	{ PLAIN(cuStreamDestroy, 4000) },
	{ PLAIN(cuStreamEndCapture, 10000) },
	{ THIRD(cuStreamGetCaptureInfo, 12030) },
	{ PLAIN(cuStreamGetCtx, 9020) },
	{ PLAIN(cuStreamGetFlags, 5050) },
	{ PLAIN(cuStreamGetId, 12000) },
	{ PLAIN(cuStreamIsCapturing, 10000) },
	{ PLAIN(cuStreamQuery, 2000) },
	{ PLAIN(cuStreamSynchronize, 2000) },
	{ PLAIN(cuStreamWaitEvent, 3020) },
	{ PLAIN(cuThreadExchangeStreamCaptureMode, 10010) },
#if CUDA_VERSION >= 12050
	{ PLAIN(cuKernelGetLibrary, 12050) },
	{ SECOND(cuStreamGetCtx, 12050) },
#endif
#if CUDA_VERSION >= 13000
	{ SECOND(cuCtxGetDevice, 13000) },
	{ SECOND(cuCtxSynchronize, 13000) },
#endif
	{},
};

/* Returns the base name of @symbol, without a suffix such as "_v2", or NULL if it is unknown. */
const char *entry_name(const char *symbol)
{
	size_t length = strcspn(symbol, "_");

	for (const struct entry *entry = entries; entry->name; entry++)
		if (!strncmp(entry->name, symbol, length) && !entry->name[length])
			return entry->name;
	return NULL;
}

static CUdriverProcAddressQueryResult search(const struct entry *table, const char *name,
					     int version, void **out)
{
	bool known = false;

	*out = NULL;
	for (const struct entry *entry = table; entry->name; entry++) {
		if (strcmp(entry->name, name) != 0 || entry->version > (int)config.driver)
			continue;
		known = true;
		if (entry->version <= version)
			*out = entry->function;
	}
	if (*out)
		return CU_GET_PROC_ADDRESS_SUCCESS;
	return known ? CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT :
		       CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
}

static CUresult get_proc_address(const char *name, void **out, int version, cuuint64_t flags,
				 CUdriverProcAddressQueryResult *status)
{
	CUdriverProcAddressQueryResult found = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;

	if (!name || !out || version > (int)config.driver ||
	    flags > CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM)
		return CUDA_ERROR_INVALID_VALUE;
	if (flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM)
		found = search(per_thread_entries, name, version, out);
	if (found == CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND)
		found = search(entries, name, version, out);
	if (status)
		*status = found;
	return CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char *symbol, void **pfn, int cudaVersion, cuuint64_t flags)
{
	return CALL(NEED_NOTHING, get_proc_address(symbol, pfn, cudaVersion, flags, NULL) ?:
					  *pfn ? CUDA_SUCCESS :
						 CUDA_ERROR_NOT_FOUND);
}

CUresult cuGetProcAddress_v2(const char *symbol, void **pfn, int cudaVersion, cuuint64_t flags,
			     CUdriverProcAddressQueryResult *symbolStatus)
{
	return CALL(NEED_NOTHING, get_proc_address(symbol, pfn, cudaVersion, flags, symbolStatus));
}

CUresult cuDriverGetVersion(int *driverVersion)
{
	return CALL(NEED_INIT_UNLESS_EARLY, PUT(driverVersion, (int)config.driver));
}
