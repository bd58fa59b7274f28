// SPDX-License-Identifier: GPL-2.0
/* With LOOKUP, it finds the driver's functions as the CUDA runtime does, instead of linking them. */
#include <cuda.h>
#include <dlfcn.h>
#include <err.h>
#include <stdint.h>

#include "api.h"

#ifdef LOOKUP
static void *look_up(const char *name)
{
	void *driver = dlopen("libcuda.so.1", RTLD_NOW), *function = NULL;
	typeof(cuGetProcAddress_v2) *find = driver ? dlsym(driver, "cuGetProcAddress_v2") : NULL;

	if (!find || find("cuGetProcAddress", (void **)&find, 12000, 0, NULL) ||
	    find(name, &function, 12000, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM, NULL) ||
	    !function)
		errx(1, "cannot find %s", name);
	return function;
}

#define CALL(name, ...) ((typeof(name) *)look_up(#name))(__VA_ARGS__)
#else
#define CALL(name, ...) name(__VA_ARGS__)
#endif

static CUstream stream;
static CUgraphExec executable;

int api_open(void **device, size_t size)
{
	CUcontext context;

	return CALL(cuInit, 0)						     ?:
		       CALL(cuDevicePrimaryCtxRetain, &context, 0)	     ?:
		       CALL(cuCtxSetCurrent, context)			     ?:
		       CALL(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING) ?:
		       CALL(cuMemAlloc, (CUdeviceptr *)device, size);
}

int api_register(void *host, size_t size)
{
	return CALL(cuMemHostRegister, host, size, 0);
}

int api_unregister(void *host)
{
	return CALL(cuMemHostUnregister, host);
}

int api_alloc_host(void **host, size_t size)
{
	return CALL(cuMemHostAlloc, host, size, 0);
}

int api_free_host(void *host)
{
	return CALL(cuMemFreeHost, host);
}

int api_upload(void *device, const void *host, size_t size)
{
	return CALL(cuMemcpyHtoDAsync, (uintptr_t)device, host, size, stream) ?:
		       CALL(cuStreamSynchronize, stream);
}

int api_download(void *host, void *device, size_t size)
{
	return CALL(cuMemcpyDtoH, host, (uintptr_t)device, size);
}

int api_capture(void *device, const void *host, size_t size)
{
	CUgraph graph;

	return CALL(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_GLOBAL)      ?:
		       CALL(cuMemcpyHtoDAsync, (uintptr_t)device, host, size, stream) ?:
		       CALL(cuStreamEndCapture, stream, &graph)			      ?:
		       CALL(cuGraphInstantiateWithFlags, &executable, graph, 0)	      ?:
		       CALL(cuGraphDestroy, graph);
}

int api_launch(void)
{
	return CALL(cuGraphLaunch, executable, stream) ?: CALL(cuStreamSynchronize, stream);
}
