// SPDX-License-Identifier: GPL-2.0
/* Entry points in which stream 0 is the per-thread stream. Only cuGetProcAddress() finds them. */
#include <cudaTypedefs.h>

#include "driver.h"

_Thread_local bool null_is_per_thread;

/* NOLINTBEGIN(bugprone-macro-parentheses): @arguments brings its own. */
#define VARIANT(call, arguments, ...)           \
	static CUresult own_##call(__VA_ARGS__) \
	{                                       \
		CUresult result;                \
                                                \
		null_is_per_thread = true;      \
		result = call arguments;        \
		null_is_per_thread = false;     \
		return result;                  \
	}
/* NOLINTEND(bugprone-macro-parentheses) */

VARIANT(cuEventRecord, (event, stream), CUevent event, CUstream stream)
VARIANT(cuEventRecordWithFlags, (event, stream, flags), CUevent event, CUstream stream,
	unsigned int flags)
VARIANT(cuGraphLaunch, (executable, stream), CUgraphExec executable, CUstream stream)
VARIANT(cuLaunchHostFunc, (stream, function, data), CUstream stream, CUhostFn function, void *data)
VARIANT(cuLaunchKernel, (function, gx, gy, gz, bx, by, bz, shared, stream, params, extra),
	CUfunction function, unsigned int gx, unsigned int gy, unsigned int gz, unsigned int bx,
	unsigned int by, unsigned int bz, unsigned int shared, CUstream stream, void **params,
	void **extra)
VARIANT(cuLaunchKernelEx, (how, function, params, extra), const CUlaunchConfig *how,
	CUfunction function, void **params, void **extra)
VARIANT(cuMemcpy3DAsync, (params, stream), const CUDA_MEMCPY3D *params, CUstream stream)
VARIANT(cuMemcpyAsync, (to, from, size, stream), CUdeviceptr to, CUdeviceptr from, size_t size,
	CUstream stream)
VARIANT(cuMemcpyDtoD, (to, from, size), CUdeviceptr to, CUdeviceptr from, size_t size)
VARIANT(cuMemcpyDtoDAsync, (to, from, size, stream), CUdeviceptr to, CUdeviceptr from, size_t size,
	CUstream stream)
VARIANT(cuMemcpyDtoH, (to, from, size), void *to, CUdeviceptr from, size_t size)
VARIANT(cuMemcpyDtoHAsync, (to, from, size, stream), void *to, CUdeviceptr from, size_t size,
	CUstream stream)
VARIANT(cuMemcpyHtoD, (to, from, size), CUdeviceptr to, const void *from, size_t size)
VARIANT(cuMemcpyHtoDAsync, (to, from, size, stream), CUdeviceptr to, const void *from, size_t size,
	CUstream stream)
VARIANT(cuMemsetD8, (to, value, count), CUdeviceptr to, unsigned char value, size_t count)
VARIANT(cuMemsetD8Async, (to, value, count, stream), CUdeviceptr to, unsigned char value,
	size_t count, CUstream stream)
VARIANT(cuMemsetD16Async, (to, value, count, stream), CUdeviceptr to, unsigned short value,
	size_t count, CUstream stream)
VARIANT(cuMemsetD32Async, (to, value, count, stream), CUdeviceptr to, unsigned int value,
	size_t count, CUstream stream)
VARIANT(cuStreamBeginCapture, (stream, mode), CUstream stream, CUstreamCaptureMode mode)
VARIANT(cuStreamEndCapture, (stream, graph), CUstream stream, CUgraph *graph)
VARIANT(cuStreamGetCtx, (stream, context), CUstream stream, CUcontext *context)
VARIANT(cuStreamGetFlags, (stream, flags), CUstream stream, unsigned int *flags)
VARIANT(cuStreamGetId, (stream, id), CUstream stream, unsigned long long *id)
VARIANT(cuStreamIsCapturing, (stream, status), CUstream stream, CUstreamCaptureStatus *status)
VARIANT(cuStreamQuery, (stream), CUstream stream)
VARIANT(cuStreamSynchronize, (stream), CUstream stream)
VARIANT(cuStreamWaitEvent, (stream, event, flags), CUstream stream, CUevent event,
	unsigned int flags)
#if CUDA_VERSION >= 12050
VARIANT(cuStreamGetCtx_v2, (stream, context, green), CUstream stream, CUcontext *context,
	CUgreenCtx *green)
#endif

#define ROW(call, version, suffix) #call, TYPED(own_##call, call##_v##version##_##suffix), version

const struct entry per_thread_entries[] = {
	{ ROW(cuEventRecord, 7000, ptsz) },
	{ ROW(cuEventRecordWithFlags, 11010, ptsz) },
	{ ROW(cuGraphLaunch, 10000, ptsz) },
	{ ROW(cuLaunchHostFunc, 10000, ptsz) },
	{ ROW(cuLaunchKernel, 7000, ptsz) },
	{ ROW(cuLaunchKernelEx, 11060, ptsz) },
	{ ROW(cuMemcpy3DAsync, 7000, ptsz) },
	{ ROW(cuMemcpyAsync, 7000, ptsz) },
	{ ROW(cuMemcpyDtoD, 7000, ptds) },
	{ ROW(cuMemcpyDtoDAsync, 7000, ptsz) },
	{ ROW(cuMemcpyDtoH, 7000, ptds) },
	{ ROW(cuMemcpyDtoHAsync, 7000, ptsz) },
	{ ROW(cuMemcpyHtoD, 7000, ptds) },
	{ ROW(cuMemcpyHtoDAsync, 7000, ptsz) },
	{ ROW(cuMemsetD8, 7000, ptds) },
	{ ROW(cuMemsetD8Async, 7000, ptsz) },
	{ ROW(cuMemsetD16Async, 7000, ptsz) },
	{ ROW(cuMemsetD32Async, 7000, ptsz) },
	{ ROW(cuStreamBeginCapture, 10010, ptsz) },
	{ ROW(cuStreamEndCapture, 10000, ptsz) },
	{ ROW(cuStreamGetCtx, 9020, ptsz) },
	{ ROW(cuStreamGetFlags, 7000, ptsz) },
	{ ROW(cuStreamGetId, 12000, ptsz) },
	{ ROW(cuStreamIsCapturing, 10000, ptsz) },
	{ ROW(cuStreamQuery, 7000, ptsz) },
	{ ROW(cuStreamSynchronize, 7000, ptsz) },
	{ ROW(cuStreamWaitEvent, 7000, ptsz) },
#if CUDA_VERSION >= 12050
	{ "cuStreamGetCtx", TYPED(own_cuStreamGetCtx_v2, cuStreamGetCtx_v12050_ptsz), 12050 },
#endif
	{},
};
