/* SPDX-License-Identifier: GPL-2.0 */
/* The driver as other code in the process calls it. The tests build without the toolkit too. */
#ifndef DRIVER_H
#define DRIVER_H

#include "../kmod/util.h"
#include "support.h"

#define ON_CUDA GMM_OPTS(gmm_opts, .device = "cuda")

enum {
	CU_OUT_OF_MEMORY = 2,
	CU_UNSUPPORTED_PTX_VERSION = 222,
	CU_UNKNOWN = 999,

	CU_NON_BLOCKING = 1,
	CU_CAPTURE_GLOBAL = 0,
	CU_ATTRIBUTE_VIRTUAL_MEMORY = 102,
};

/* CUmemAllocationProp and CUmemAccessDesc, for device 0. */
struct cu_allocation {
	int type, handle_types, location_type, location;
	void *unused[2];
};

struct cu_access {
	int location_type, location, flags;
};

#define CU_ALLOCATION (&(struct cu_allocation){ .type = 1, .location_type = 1 })
#define CU_ACCESS (&(struct cu_access){ .location_type = 1, .flags = 3 })

/* Only their types are used: nothing links with the driver. */
int cuCtxGetCurrent(void **context);
int cuCtxPushCurrent_v2(void *context);
int cuCtxPopCurrent_v2(void **context);
int cuDeviceGetAttribute(int *value, int attribute, int device);
int cuDevicePrimaryCtxRelease_v2(int device);
int cuDevicePrimaryCtxReset_v2(int device);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuDriverGetVersion(int *version);
int cuGraphDestroy(void *graph);
int cuLaunchKernel(void *function, unsigned int grid_x, unsigned int grid_y, unsigned int grid_z,
		   unsigned int block_x, unsigned int block_y, unsigned int block_z,
		   unsigned int shared, void *stream, void **params, void **extra);
int cuMemAddressFree(void *addr, size_t size);
int cuMemAddressReserve(void **addr, size_t size, size_t align, void *hint, uint64_t flags);
int cuMemAlloc_v2(void **addr, size_t size);
int cuMemCreate(uint64_t *handle, size_t size, const struct cu_allocation *how, uint64_t flags);
int cuMemFree_v2(void *addr);
int cuMemGetAllocationGranularity(size_t *granule, const struct cu_allocation *how, int option);
int cuMemHostRegister_v2(void *addr, size_t size, unsigned int flags);
int cuMemHostUnregister(void *addr);
int cuMemMap(void *addr, size_t size, size_t offset, uint64_t handle, uint64_t flags);
int cuMemRelease(uint64_t handle);
int cuMemSetAccess(void *addr, size_t size, const struct cu_access *access, size_t count);
int cuMemUnmap(void *addr, size_t size);
int cuMemcpyDtoDAsync_v2(void *dst, const void *src, size_t size, void *stream);
int cuModuleGetFunction(void **function, void *module, const char *name);
int cuModuleLoadData(void **module, const void *image);
int cuModuleUnload(void *module);
int cuStreamBeginCapture_v2(void *stream, int mode);
int cuStreamCreate(void **stream, unsigned int flags);
int cuStreamDestroy_v2(void *stream);
int cuStreamEndCapture(void *stream, void **graph);
int cuStreamSynchronize(void *stream);
int cuThreadExchangeStreamCaptureMode(int *mode);

#define CU_RESULT(name, ...) ((typeof(name) *)driver_symbol(#name))(__VA_ARGS__)

/* A call that must succeed. */
#define CU(name, ...)                                                                         \
	do {                                                                                  \
		int result_ = CU_RESULT(name, __VA_ARGS__);                                   \
                                                                                              \
		if (result_)                                                                  \
			errx(1, "%s:%d: %s returned %d", __FILE__, __LINE__, #name, result_); \
	} while (0)

#endif /* DRIVER_H */
