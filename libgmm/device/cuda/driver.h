/* SPDX-License-Identifier: MIT */
/* The driver's entry points, and the one way to call them. */
#ifndef DEVICE_CUDA_DRIVER_H
#define DEVICE_CUDA_DRIVER_H

#include <cuda.h>
#include <cudaTypedefs.h>

#include "core/error.h"
#include "core/thread.h"
#include "device/device.h"

/*
 * Each is asked for at exactly the version of its prototype, since one name can
 * stand for several ABIs. The "cu" is left off, out of reach of cuda.h's macros.
 */
#define DRIVER_CALLS(X)                       \
	X(CtxGetId, 12000)                    \
	X(CtxPopCurrent, 4000)                \
	X(CtxPushCurrent, 4000)               \
	X(CtxSynchronize, 2000)               \
	X(DeviceGet, 2000)                    \
	X(DeviceGetAttribute, 2000)           \
	X(DeviceGetCount, 2000)               \
	X(DeviceGetName, 2000)                \
	X(DevicePrimaryCtxRelease, 11000)     \
	X(DevicePrimaryCtxRetain, 7000)       \
	X(DeviceTotalMem, 3020)               \
	X(DriverGetVersion, 2020)             \
	X(EventCreate, 2000)                  \
	X(EventDestroy, 4000)                 \
	X(EventQuery, 2000)                   \
	X(EventRecord, 2000)                  \
	X(EventSynchronize, 2000)             \
	X(GetErrorName, 6000)                 \
	X(GetErrorString, 6000)               \
	X(GraphAddEmptyNode, 10000)           \
	X(GraphAddHostNode, 10000)            \
	X(GraphAddKernelNode, 12000)          \
	X(GraphAddMemcpyNode, 10000)          \
	X(GraphCreate, 10000)                 \
	X(GraphDestroy, 10000)                \
	X(GraphExecDestroy, 10000)            \
	X(GraphExecUpdate, 12000)             \
	X(GraphGetNodes, 10000)               \
	X(GraphInstantiateWithFlags, 11040)   \
	X(GraphKernelNodeGetParams, 12000)    \
	X(GraphLaunch, 10000)                 \
	X(GraphNodeGetType, 10000)            \
	X(LaunchHostFunc, 10000)              \
	X(LaunchKernel, 4000)                 \
	X(MemAddressFree, 10020)              \
	X(MemAddressReserve, 10020)           \
	X(MemAlloc, 3020)                     \
	X(MemCreate, 10020)                   \
	X(MemFree, 3020)                      \
	X(MemFreeHost, 2000)                  \
	X(MemGetAddressRange, 3020)           \
	X(MemGetAllocationGranularity, 10020) \
	X(MemHostAlloc, 2020)                 \
	X(MemHostRegister, 6050)              \
	X(MemHostUnregister, 4000)            \
	X(MemMap, 10020)                      \
	X(MemRelease, 10020)                  \
	X(MemSetAccess, 10020)                \
	X(MemUnmap, 10020)                    \
	X(MemcpyDtoDAsync, 3020)              \
	X(MemcpyDtoHAsync, 3020)              \
	X(MemcpyHtoDAsync, 3020)              \
	X(ModuleGetFunction, 2000)            \
	X(ModuleLoadData, 2000)               \
	X(ModuleUnload, 2000)                 \
	X(PointerGetAttribute, 4000)          \
	X(PointerGetAttributes, 7000)         \
	X(StreamBeginCapture, 10010)          \
	X(StreamCreate, 2000)                 \
	X(StreamDestroy, 4000)                \
	X(StreamEndCapture, 10000)            \
	X(StreamGetCtx, 9020)                 \
	X(StreamIsCapturing, 10000)           \
	X(StreamQuery, 2000)                  \
	X(StreamSynchronize, 2000)            \
	X(StreamWaitEvent, 3020)              \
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

struct driver {
#define DECLARE(name, version) PFN_cu##name##_v##version name;
	DRIVER_CALLS(DECLARE)
	FOREIGN_CALLS(DECLARE)
#undef DECLARE
	/* NULL before drivers 12.3 and 12.4. Spelt out, because older toolkits lack their types. */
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
	const char *lacks; /* NULL, or one of those or of FOREIGN_CALLS() that is NULL */
};

struct cuda_device {
	struct device base;
	struct driver cu;
	int ordinal;
	CUdevice device;
	CUcontext context; /* the primary one, shared with the rest of the process */
	unsigned long long context_id; /* which a reset changes */

	void *module, *cast_few, *cast_many, *fill; /* our own kernels */
	struct kept_error no_kernels; /* why this driver or GPU cannot have them */

	/* The first error that ruined the context. The lock orders those who would set it. */
	struct spinlock fault_lock;
	_Atomic CUresult fault;
	const char *fault_call;
};

static inline struct cuda_device *to_cuda(struct device *device)
{
	return container_of(device, struct cuda_device, base);
}

int driver_resolve(void *library, struct driver *cu);
void driver_word_error(struct cuda_device *dev, const char *call, CUresult result);
int cuda_fault(struct device *device);

static inline int cuda_errno(struct cuda_device *dev, const char *call, CUresult result)
{
	if (!result)
		return 0;
	driver_word_error(dev, call, result);
	return result == CUDA_ERROR_OUT_OF_MEMORY ? -ENOMEM : -EIO;
}

/* The state of a thread while it calls the driver. */
struct visit {
	bool in_context;
	CUstreamCaptureMode mode;
};

CUresult cuda_enter(struct cuda_device *dev, struct visit *visit);
void cuda_leave(struct cuda_device *dev, struct visit *visit);
CUresult cuda_note(struct cuda_device *dev, const char *call, CUresult result);

#define cuda_visit(dev, context, name, ...)                    \
	({                                                     \
		struct visit visit_ = { context };             \
		CUresult result_ = cuda_enter(dev, &visit_);   \
                                                               \
		if (!result_) {                                \
			result_ = (dev)->cu.name(__VA_ARGS__); \
			cuda_leave(dev, &visit_);              \
		}                                              \
		cuda_note(dev, "cu" #name, result_);           \
		result_;                                       \
	})

/* Calls the driver in our context, leaving the thread as it was. Gives the CUresult. */
#define cuda_call(dev, name, ...) cuda_visit(dev, true, name, __VA_ARGS__)
/* The same, giving 0 or a worded errno. */
#define cuda_do(dev, name, ...) cuda_errno(dev, "cu" #name, cuda_call(dev, name, __VA_ARGS__))

/* For a call whose failure nobody could act on, such as a release: it gets a second try. */
#define cuda_insist(call) ((call) ? (call) : CUDA_SUCCESS)
#define cuda_release(dev, name, ...) ((void)cuda_insist(cuda_call(dev, name, __VA_ARGS__)))

#endif /* DEVICE_CUDA_DRIVER_H */
