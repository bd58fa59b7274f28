/* SPDX-License-Identifier: GPL-2.0 */
/* The driver's entry points, and the two ways to call them. */
#ifndef DRIVER_H
#define DRIVER_H

#include <cuda.h>
#include <cudaTypedefs.h>

#include "question.h"

/* Each is looked up at the version of its prototype. Without "cu", cuda.h renames none. */
#define DRIVER_CALLS(X)                        \
	X(CtxGetId, 12000)                     \
	X(CtxPopCurrent, 4000)                 \
	X(CtxPushCurrent, 4000)                \
	X(CtxSynchronize, 2000)                \
	X(DeviceGet, 2000)                     \
	X(DeviceGetAttribute, 2000)            \
	X(DeviceGetName, 2000)                 \
	X(DevicePrimaryCtxRelease, 11000)      \
	X(DevicePrimaryCtxReset, 11000)        \
	X(DevicePrimaryCtxRetain, 7000)        \
	X(DriverGetVersion, 2020)              \
	X(EventCreate, 2000)                   \
	X(EventDestroy, 4000)                  \
	X(EventQuery, 2000)                    \
	X(EventRecord, 2000)                   \
	X(EventSynchronize, 2000)              \
	X(FuncGetAttribute, 2020)              \
	X(FuncGetModule, 11000)                \
	X(FuncGetName, 12030)                  \
	X(FuncSetAttribute, 9000)              \
	X(GetErrorName, 6000)                  \
	X(GetErrorString, 6000)                \
	X(GraphAddDependencies, 12030)         \
	X(GraphAddEmptyNode, 10000)            \
	X(GraphAddHostNode, 10000)             \
	X(GraphAddKernelNode, 12000)           \
	X(GraphAddMemcpyNode, 10000)           \
	X(GraphAddMemsetNode, 10000)           \
	X(GraphClone, 10000)                   \
	X(GraphCreate, 10000)                  \
	X(GraphDestroy, 10000)                 \
	X(GraphExecMemcpyNodeSetParams, 10020) \
	X(GraphExecUpdate, 12000)              \
	X(GraphGetEdges, 12030)                \
	X(GraphGetNodes, 10000)                \
	X(GraphInstantiateWithFlags, 11040)    \
	X(GraphKernelNodeGetAttribute, 11000)  \
	X(GraphKernelNodeGetParams, 12000)     \
	X(GraphKernelNodeSetAttribute, 11000)  \
	X(GraphLaunch, 10000)                  \
	X(GraphMemcpyNodeGetParams, 10000)     \
	X(GraphNodeGetType, 10000)             \
	X(Init, 2000)                          \
	X(KernelGetAttribute, 12000)           \
	X(KernelGetFunction, 12000)            \
	X(LaunchKernel, 4000)                  \
	X(LaunchKernelEx, 11060)               \
	X(LibraryGetKernel, 12000)             \
	X(LibraryGetModule, 12000)             \
	X(LibraryLoadData, 12000)              \
	X(MemAddressFree, 10020)               \
	X(MemAddressReserve, 10020)            \
	X(MemAlloc, 3020)                      \
	X(MemCreate, 10020)                    \
	X(MemExportToShareableHandle, 10020)   \
	X(MemFree, 3020)                       \
	X(MemFreeHost, 2000)                   \
	X(MemGetAllocationGranularity, 10020)  \
	X(MemHostAlloc, 2020)                  \
	X(MemHostGetDevicePointer, 3020)       \
	X(MemHostRegister, 6050)               \
	X(MemHostUnregister, 4000)             \
	X(MemImportFromShareableHandle, 10020) \
	X(MemMap, 10020)                       \
	X(MemRelease, 10020)                   \
	X(MemSetAccess, 10020)                 \
	X(MemUnmap, 10020)                     \
	X(MemcpyAsync, 4000)                   \
	X(MemcpyDtoDAsync, 3020)               \
	X(MemcpyDtoHAsync, 3020)               \
	X(MemcpyHtoDAsync, 3020)               \
	X(ModuleGetFunction, 2000)             \
	X(ModuleGetGlobal, 3020)               \
	X(ModuleLoadData, 2000)                \
	X(ModuleUnload, 2000)                  \
	X(PointerGetAttribute, 4000)           \
	X(PointerGetAttributes, 7000)          \
	X(StreamBeginCapture, 10010)           \
	X(StreamCreate, 2000)                  \
	X(StreamDestroy, 4000)                 \
	X(StreamEndCapture, 10000)             \
	X(StreamQuery, 2000)                   \
	X(StreamSynchronize, 2000)             \
	X(ThreadExchangeStreamCaptureMode, 10010)

#define DECLARE(name, version)                       \
	typedef PFN_cu##name##_v##version name##_fn; \
	enum {                                       \
		name##_version = (version)           \
	};
DRIVER_CALLS(DECLARE)
#undef DECLARE

/* Opens libcuda.so.1 at the first call. */
void *driver_symbol(const char *name);
/* Looks up an entry point, and ends the question if the driver lacks it. */
void *driver_entry(const char *name, int version);
/* Returns the result's name without "CUDA_ERROR_". Does not call the driver. */
const char *result_name(CUresult result);

#define ENTRY(name) ((name##_fn)driver_entry("cu" #name, name##_version))

/* The arguments must not call the driver, or a crash would be attributed to the wrong call. */
#define DRIVER_CALL(name, is_setup, ...)                \
	({                                              \
		name##_fn entry_ = ENTRY(name);         \
		CUresult result_;                       \
                                                        \
		set_current_call("cu" #name, is_setup); \
		result_ = entry_(__VA_ARGS__);          \
		set_current_call(NULL, false);          \
		result_;                                \
	})

/* Makes the call under test, and returns its CUresult. */
#define TRY(name, ...) DRIVER_CALL(name, false, __VA_ARGS__)
/* Makes a setup call. If it fails, the question ends unanswered. */
#define MUST(name, ...) must("cu" #name, DRIVER_CALL(name, true, __VA_ARGS__))

void must(const char *call, CUresult result);
/* Adds "@what=RESULT" to the answer. Returns true if @result is success. */
bool answer_result(const char *what, CUresult result);

#endif /* DRIVER_H */
