// SPDX-License-Identifier: GPL-2.0
/* Allocations, copies and memsets. */
#include "runtime.h"

static CUresult allocate(void **out, size_t size)
{
	CUdeviceptr address = 0;
	CUresult result = size ? cuMemAlloc(&address, size) : CUDA_SUCCESS;

	*out = (void *)(uintptr_t)address;
	return result;
}

cudaError_t cudaMalloc(void **devPtr, size_t size)
{
	return IN_CONTEXT(allocate(devPtr, size));
}

/* The runtime synchronises the device before it frees, and PyTorch relies on that. */
cudaError_t cudaFree(void *devPtr)
{
	return IN_CONTEXT(devPtr ? cuCtxSynchronize() ?: cuMemFree((uintptr_t)devPtr) :
				   CUDA_SUCCESS);
}

cudaError_t cudaHostAlloc(void **pHost, size_t size, unsigned int flags)
{
	return IN_CONTEXT(cuMemHostAlloc(pHost, size, flags));
}

cudaError_t cudaMallocHost(void **ptr, size_t size)
{
	return cudaHostAlloc(ptr, size, 0);
}

cudaError_t cudaFreeHost(void *ptr)
{
	return IN_CONTEXT(cuCtxSynchronize() ?: cuMemFreeHost(ptr));
}

cudaError_t cudaHostRegister(void *ptr, size_t size, unsigned int flags)
{
	return IN_CONTEXT(cuMemHostRegister(ptr, size, flags));
}

cudaError_t cudaHostUnregister(void *ptr)
{
	return IN_CONTEXT(cuMemHostUnregister(ptr));
}

cudaError_t cudaHostGetDevicePointer(void **pDevice, void *pHost, unsigned int flags)
{
	return IN_CONTEXT(cuMemHostGetDevicePointer((CUdeviceptr *)pDevice, pHost, flags));
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total)
{
	return IN_CONTEXT(cuMemGetInfo(free, total));
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *ptr)
{
	CUpointer_attribute asked[] = { CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
					CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
					CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
					CU_POINTER_ATTRIBUTE_HOST_POINTER };
	void *answers[] = { &attributes->type, &attributes->device, &attributes->devicePointer,
			    &attributes->hostPointer };

	*attributes = (struct cudaPointerAttributes){};
	return IN_CONTEXT(cuPointerGetAttributes(4, asked, answers, (uintptr_t)ptr));
}

static CUresult copy(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind,
		     CUstream stream)
{
	switch (kind) {
	case cudaMemcpyHostToDevice:
		return cuMemcpyHtoDAsync((uintptr_t)dst, src, count, stream);
	case cudaMemcpyDeviceToHost:
		return cuMemcpyDtoHAsync(dst, (uintptr_t)src, count, stream);
	case cudaMemcpyDeviceToDevice:
		return cuMemcpyDtoDAsync((uintptr_t)dst, (uintptr_t)src, count, stream);
	default:
		return cuMemcpyAsync((uintptr_t)dst, (uintptr_t)src, count, stream);
	}
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind,
			    cudaStream_t stream)
{
	return IN_CONTEXT(copy(dst, src, count, kind, stream));
}

cudaError_t cudaMemcpy(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind)
{
	return IN_CONTEXT(copy(dst, src, count, kind, NULL) ?: cuStreamSynchronize(NULL));
}

cudaError_t cudaMemcpyPeerAsync(void *dst, int dstDevice, const void *src, int srcDevice,
				size_t count, cudaStream_t stream)
{
	return cudaMemcpyAsync(dst, src, count, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream)
{
	return IN_CONTEXT(cuMemsetD8Async((uintptr_t)devPtr, value, count, stream));
}

cudaError_t cudaMemset(void *devPtr, int value, size_t count)
{
	return cudaMemsetAsync(devPtr, value, count, NULL);
}
