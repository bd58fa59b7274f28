/* SPDX-License-Identifier: MIT */
/*
 * The driver's entry points, and the macros through which every call to them goes.
 *
 * Each of the backend's calls pushes the primary context and relaxes the thread's capture mode, so
 * it disturbs no other library.
 */
#ifndef DEVICE_CUDA_DRIVER_H
#define DEVICE_CUDA_DRIVER_H

#include <cuda.h>
#include <cudaTypedefs.h>

#include "core/error.h"
#include "core/thread.h"
#include "device/device.h"

/*
 * Each is looked up at exactly the version of its prototype, since one name can have several ABIs.
 * The "cu" prefix is omitted so that cuda.h's macros do not rename them.
 */
#define DRIVER_CALLS(X)                        \
	X(CtxEnablePeerAccess, 4000)           \
	X(CtxGetId, 12000)                     \
	X(CtxPopCurrent, 4000)                 \
	X(CtxPushCurrent, 4000)                \
	X(CtxSynchronize, 2000)                \
	X(DeviceCanAccessPeer, 4000)           \
	X(DeviceGet, 2000)                     \
	X(DeviceGetAttribute, 2000)            \
	X(DeviceGetCount, 2000)                \
	X(DeviceGetName, 2000)                 \
	X(DeviceGetUuid, 11040)                \
	X(DevicePrimaryCtxRelease, 11000)      \
	X(DevicePrimaryCtxRetain, 7000)        \
	X(DeviceTotalMem, 3020)                \
	X(DriverGetVersion, 2020)              \
	X(EventCreate, 2000)                   \
	X(EventDestroy, 4000)                  \
	X(EventQuery, 2000)                    \
	X(EventRecord, 2000)                   \
	X(EventSynchronize, 2000)              \
	X(GetErrorName, 6000)                  \
	X(GetErrorString, 6000)                \
	X(GraphAddEmptyNode, 10000)            \
	X(GraphAddHostNode, 10000)             \
	X(GraphAddKernelNode, 12000)           \
	X(GraphAddMemcpyNode, 10000)           \
	X(GraphCreate, 10000)                  \
	X(GraphDestroy, 10000)                 \
	X(GraphExecDestroy, 10000)             \
	X(GraphExecUpdate, 12000)              \
	X(GraphGetNodes, 10000)                \
	X(GraphInstantiateWithFlags, 11040)    \
	X(GraphKernelNodeGetParams, 12000)     \
	X(GraphLaunch, 10000)                  \
	X(GraphNodeGetType, 10000)             \
	X(LaunchHostFunc, 10000)               \
	X(LaunchKernel, 4000)                  \
	X(MemAddressFree, 10020)               \
	X(MemAddressReserve, 10020)            \
	X(MemAlloc, 3020)                      \
	X(MemCreate, 10020)                    \
	X(MemExportToShareableHandle, 10020)   \
	X(MemFree, 3020)                       \
	X(MemFreeHost, 2000)                   \
	X(MemGetAccess, 10020)                 \
	X(MemGetAddressRange, 3020)            \
	X(MemGetAllocationGranularity, 10020)  \
	X(MemHostAlloc, 2020)                  \
	X(MemHostRegister, 6050)               \
	X(MemHostUnregister, 4000)             \
	X(MemImportFromShareableHandle, 10020) \
	X(MemMap, 10020)                       \
	X(MemRelease, 10020)                   \
	X(MemSetAccess, 10020)                 \
	X(MemUnmap, 10020)                     \
	X(MemcpyDtoDAsync, 3020)               \
	X(MemcpyDtoHAsync, 3020)               \
	X(MemcpyHtoDAsync, 3020)               \
	X(MemcpyPeerAsync, 4000)               \
	X(ModuleGetFunction, 2000)             \
	X(ModuleLoadData, 2000)                \
	X(ModuleUnload, 2000)                  \
	X(PointerGetAttribute, 4000)           \
	X(PointerGetAttributes, 7000)          \
	X(StreamBeginCapture, 10010)           \
	X(StreamCreate, 2000)                  \
	X(StreamDestroy, 4000)                 \
	X(StreamEndCapture, 10000)             \
	X(StreamGetCtx, 9020)                  \
	X(StreamIsCapturing, 10000)            \
	X(StreamQuery, 2000)                   \
	X(StreamSynchronize, 2000)             \
	X(StreamWaitEvent, 3020)               \
	X(ThreadExchangeStreamCaptureMode, 10010)

/* Only foreign graphs need these. */
#define FOREIGN_CALLS(X)                      \
	X(FuncGetAttribute, 2020)             \
	X(FuncSetAttribute, 9000)             \
	X(GraphAddMemsetNode, 10000)          \
	X(GraphChildGraphNodeGetGraph, 10000) \
	X(GraphClone, 10000)                  \
	X(GraphKernelNodeGetAttribute, 11000) \
	X(GraphKernelNodeSetAttribute, 11000) \
	X(GraphMemcpyNodeGetParams, 10000)    \
	X(GraphMemcpyNodeSetParams, 10000)    \
	X(GraphMemsetNodeGetParams, 10000)    \
	X(GraphMemsetNodeSetParams, 10000)    \
	X(GraphNodeFindInClone, 10000)        \
	X(KernelGetFunction, 12000)

struct cuda_driver {
#define DECLARE(name, version) PFN_cu##name##_v##version name;
	DRIVER_CALLS(DECLARE)
	FOREIGN_CALLS(DECLARE)
#undef DECLARE
	/* NULL before drivers 12.3 and 12.4. Older toolkits lack these types. */
	CUresult (*FuncGetName)(const char **name, CUfunction function);
	CUresult (*FuncGetParamInfo)(CUfunction function, size_t index, size_t *offset,
				     size_t *size);
	CUresult (*GraphGetEdges)(CUgraph graph, CUgraphNode *from, CUgraphNode *to, void *data,
				  size_t *count);
	CUresult (*GraphAddDependencies)(CUgraph graph, const CUgraphNode *from,
					 const CUgraphNode *to, const void *data, size_t count);
	CUresult (*StreamGetCaptureInfo)(CUstream stream, CUstreamCaptureStatus *status,
					 cuuint64_t *id, CUgraph *graph, const CUgraphNode **nodes,
					 const void **data, size_t *count);
	const char *missing; /* one of those or of FOREIGN_CALLS() that is missing, or NULL */
};

struct cuda_device {
	struct device base;
	struct cuda_driver cu;
	int ordinal;
	CUdevice device;
	CUcontext context; /* the primary context, shared with the rest of the process */
	unsigned long long context_id; /* changes when the context is reset */

	void *module, *cast_few, *cast_many, *fill; /* the built-in kernels */
	struct saved_error no_kernels; /* why they could not be loaded on this driver or GPU */

	/* The first sticky error, after which the context is unusable. Writers hold the lock. */
	struct spinlock fault_lock;
	_Atomic CUresult fault;
	const char *fault_call;
};

static inline struct cuda_device *to_cuda(struct device *device)
{
	return container_of(device, struct cuda_device, base);
}

extern const struct device_queue_ops cuda_queue_ops;
extern const struct device_memory_ops cuda_memory_ops;
extern const struct device_module_ops cuda_module_ops;
extern const struct device_graph_ops cuda_graph_ops;

int driver_resolve(void *library, struct cuda_driver *cu);
void driver_set_error(struct cuda_device *dev, const char *call, CUresult result);
int cuda_fault(struct device *device);
int cuda_load_builtin_kernels(struct cuda_device *dev);
/* Fills in the capacity, the granule and the NUMA node of struct device. */
int cuda_query_memory(struct cuda_device *dev);

/* Implements device_queue_ops.guard_capture(). */
int cuda_guard_capture(struct cuda_device *dev, CUstream stream);
/* Implements device_queue_ops.unguard_capture(). */
int cuda_unguard_capture(struct cuda_device *dev, CUstream stream);

static inline int cuda_errno(struct cuda_device *dev, const char *call, CUresult result)
{
	if (!result)
		return 0;
	driver_set_error(dev, call, result);
	return result == CUDA_ERROR_OUT_OF_MEMORY ? -ENOMEM : -EIO;
}

/* What cuda_enter() changed in the calling thread, and cuda_leave() restores. */
struct cuda_scope {
	bool in_context;
	CUstreamCaptureMode mode;
};

CUresult cuda_enter(struct cuda_device *dev, struct cuda_scope *scope);
void cuda_leave(struct cuda_device *dev, struct cuda_scope *scope);
/* Records @result if it is the context's first sticky error. */
void cuda_note_fault(struct cuda_device *dev, const char *call, CUresult result);

/* Calls the driver, in our context if @context is true, and restores the thread's state. */
#define cuda_call_in(dev, context, name, ...)                  \
	({                                                     \
		struct cuda_scope scope_ = { context };        \
		CUresult result_ = cuda_enter(dev, &scope_);   \
                                                               \
		if (!result_) {                                \
			result_ = (dev)->cu.name(__VA_ARGS__); \
			cuda_leave(dev, &scope_);              \
		}                                              \
		cuda_note_fault(dev, "cu" #name, result_);     \
		result_;                                       \
	})

/* Calls the driver in our context. Returns the CUresult. */
#define cuda_call(dev, name, ...) cuda_call_in(dev, true, name, __VA_ARGS__)
/* Like cuda_call(), but returns 0 or an errno, and sets the message. */
#define cuda_do(dev, name, ...) cuda_errno(dev, "cu" #name, cuda_call(dev, name, __VA_ARGS__))

/* Retries a call once. For calls whose failure the caller cannot handle, such as a release. */
#define cuda_retry_once(call) ((call) ? (call) : CUDA_SUCCESS)
#define cuda_release(dev, name, ...) ((void)cuda_retry_once(cuda_call(dev, name, __VA_ARGS__)))

#endif /* DEVICE_CUDA_DRIVER_H */
