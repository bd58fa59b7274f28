// SPDX-License-Identifier: GPL-2.0
/* Devices, their primary contexts, errors and versions. */
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "runtime.h"

#define MAX_DEVICES 8
#define GREATEST_PRIORITY (-5)

static _Thread_local cudaError_t last_error;
static _Thread_local int chosen_device;

cudaError_t runtime_result(CUresult result)
{
	if (result && result != CUDA_ERROR_NOT_READY)
		last_error = (cudaError_t)result;
	return (cudaError_t)result;
}

cudaError_t cudaPeekAtLastError(void)
{
	return last_error;
}

cudaError_t cudaGetLastError(void)
{
	cudaError_t error = last_error;

	last_error = cudaSuccess;
	return error;
}

const char *cudaGetErrorName(cudaError_t error)
{
	const char *name;

	return cuGetErrorName((CUresult)error, &name) ? "unrecognized error code" : name;
}

const char *cudaGetErrorString(cudaError_t error)
{
	const char *text;

	return cuGetErrorString((CUresult)error, &text) ? "unrecognized error code" : text;
}

/* The runtime holds one reference to each primary context that it has used. */
static CUresult use_primary(int device)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	static CUcontext primaries[MAX_DEVICES];
	CUresult result = CUDA_SUCCESS;

	if (device < 0 || device >= MAX_DEVICES)
		return CUDA_ERROR_INVALID_DEVICE;
	pthread_mutex_lock(&lock);
	if (!primaries[device])
		result = cuInit(0) ?: cuDevicePrimaryCtxRetain(&primaries[device], device);
	pthread_mutex_unlock(&lock);
	return result ?: cuCtxSetCurrent(primaries[device]);
}

CUresult runtime_context(void)
{
	CUcontext context;

	return !cuCtxGetCurrent(&context) && context ? CUDA_SUCCESS : use_primary(chosen_device);
}

cudaError_t cudaSetDevice(int device)
{
	CUresult result = use_primary(device);

	if (!result)
		chosen_device = device;
	return runtime_result(result);
}

/* This creates no context. */
cudaError_t cudaGetDevice(int *device)
{
	CUresult result = cuInit(0);

	if (!result && cuCtxGetDevice(device))
		*device = chosen_device;
	return runtime_result(result);
}

cudaError_t cudaGetDeviceCount(int *count)
{
	*count = 0;
	return runtime_result(cuInit(0) ?: cuDeviceGetCount(count));
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attr, int device)
{
	return runtime_result(
		cuInit(0) ?: cuDeviceGetAttribute(value, (CUdevice_attribute)attr, device));
}

static int attribute(CUdevice_attribute which, int device)
{
	int value = 0;

	cuDeviceGetAttribute(&value, which, device);
	return value;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *prop, int device)
{
#define GET(name) attribute(CU_DEVICE_ATTRIBUTE_##name, device)
	CUresult result = cuInit(0);

	*prop = (struct cudaDeviceProp){
		.major = GET(COMPUTE_CAPABILITY_MAJOR),
		.minor = GET(COMPUTE_CAPABILITY_MINOR),
		.multiProcessorCount = GET(MULTIPROCESSOR_COUNT),
		.warpSize = GET(WARP_SIZE),
		.maxThreadsPerBlock = GET(MAX_THREADS_PER_BLOCK),
		.maxThreadsPerMultiProcessor = GET(MAX_THREADS_PER_MULTIPROCESSOR),
		.maxBlocksPerMultiProcessor = GET(MAX_BLOCKS_PER_MULTIPROCESSOR),
		.maxThreadsDim = { GET(MAX_BLOCK_DIM_X), GET(MAX_BLOCK_DIM_Y),
				   GET(MAX_BLOCK_DIM_Z) },
		.maxGridSize = { GET(MAX_GRID_DIM_X), GET(MAX_GRID_DIM_Y), GET(MAX_GRID_DIM_Z) },
		.sharedMemPerBlock = GET(MAX_SHARED_MEMORY_PER_BLOCK),
		.sharedMemPerBlockOptin = GET(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
		.sharedMemPerMultiprocessor = GET(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
		.regsPerBlock = GET(MAX_REGISTERS_PER_BLOCK),
		.regsPerMultiprocessor = GET(MAX_REGISTERS_PER_MULTIPROCESSOR),
		.l2CacheSize = GET(L2_CACHE_SIZE),
		.unifiedAddressing = GET(UNIFIED_ADDRESSING),
		.hostRegisterSupported = GET(HOST_REGISTER_SUPPORTED),
		.canMapHostMemory = 1,
		.pciBusID = device,
	};
#undef GET
	result = result ?: cuDeviceGetName(prop->name, sizeof(prop->name), device);
	return runtime_result(result ?: cuDeviceTotalMem(&prop->totalGlobalMem, device));
}

cudaError_t cudaDeviceGetPCIBusId(char *pciBusId, int len, int device)
{
	snprintf(pciBusId, len, "0000:%02x:00.0", device);
	return cudaSuccess;
}

/* The double's kernels cannot reach another device's memory. */
cudaError_t cudaDeviceCanAccessPeer(int *canAccessPeer, int device, int peerDevice)
{
	*canAccessPeer = 0;
	return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *leastPriority, int *greatestPriority)
{
	if (leastPriority)
		*leastPriority = 0;
	if (greatestPriority)
		*greatestPriority = GREATEST_PRIORITY;
	return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void)
{
	return IN_CONTEXT(cuCtxSynchronize());
}

cudaError_t cudaRuntimeGetVersion(int *runtimeVersion)
{
	*runtimeVersion = CUDART_VERSION;
	return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *driverVersion)
{
	return runtime_result(cuInit(0) ?: cuDriverGetVersion(driverVersion));
}

static CUresult not_supported(void)
{
	return CUDA_ERROR_NOT_SUPPORTED;
}

/* PyTorch requires every entry point that it knows of, and calls some only to probe them. */
cudaError_t cudaGetDriverEntryPointByVersion(const char *symbol, void **funcPtr,
					     unsigned int cudaVersion, unsigned long long flags,
					     enum cudaDriverEntryPointQueryResult *driverStatus)
{
	int version = 0;
	CUresult result = cuInit(0) ?: cuDriverGetVersion(&version);

	if ((unsigned int)version > cudaVersion)
		version = (int)cudaVersion;
	result = result ?: cuGetProcAddress(symbol, funcPtr, version, flags, NULL);
	if (!result && !*funcPtr)
		*funcPtr = not_supported;
	if (!result && driverStatus)
		*driverStatus = cudaDriverEntryPointSuccess;
	return runtime_result(result);
}
