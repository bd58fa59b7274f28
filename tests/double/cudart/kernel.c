// SPDX-License-Identifier: GPL-2.0
/*
 * The kernels that nvcc's host code registers, and their launches. A cudaKernel_t is the address
 * of the kernel's host stub. As in NVIDIA's runtime, an image is loaded when it is first needed.
 */
#include <err.h>
#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "registration.h"
#include "runtime.h"

#define MAX_NESTED_LAUNCHES 16

struct image {
	const void *fatbin;
	CUlibrary library;
};

struct kernel {
	const void *stub;
	const char *name;
	struct image *image;
	CUkernel handle;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *kernels; /* a tree, by stub */

/* The <<< >>> configurations. It is a stack, since an argument may launch a kernel too. */
static _Thread_local cudaLaunchConfig_t configurations[MAX_NESTED_LAUNCHES];
static _Thread_local unsigned int depth;

static int by_stub(const void *left, const void *right)
{
	const struct kernel *a = left, *b = right;

	return (a->stub > b->stub) - (a->stub < b->stub);
}

void **__cudaRegisterFatBinary(void *fatbin)
{
	struct image *image = calloc(1, sizeof(*image));

	if (!image)
		err(1, "cannot register an image");
	image->fatbin = fatbin;
	return (void **)image;
}

void __cudaRegisterFunction(void **image, const char *stub, char *function, const char *name,
			    int thread_limit, uint3 *tid, uint3 *bid, dim3 *block, dim3 *grid,
			    int *warp_size)
{
	struct kernel *kernel = malloc(sizeof(*kernel));
	struct kernel **found;

	if (!kernel)
		err(1, "cannot register %s", name);
	*kernel = (struct kernel){ stub, name, (struct image *)image };
	pthread_mutex_lock(&lock);
	found = tsearch(kernel, &kernels, by_stub);
	/* Several files may instantiate one template. */
	if (!found || *found != kernel)
		free(kernel);
	pthread_mutex_unlock(&lock);
}

void __cudaRegisterVar(void **image, char *host, char *device, const char *name, int external,
		       size_t size, int constant, int global)
{
}

void __cudaRegisterFatBinaryEnd(void **image)
{
}

void __cudaUnregisterFatBinary(void **image)
{
}

/* A lazy load is allowed during a capture. */
static CUresult load(struct kernel *kernel)
{
	CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
	struct image *image = kernel->image;
	CUresult result = cuThreadExchangeStreamCaptureMode(&mode);

	if (result)
		return result;
	if (!image->library)
		result = cuLibraryLoadData(&image->library, image->fatbin, NULL, NULL, 0, NULL,
					   NULL, 0);
	result = result ?: cuLibraryGetKernel(&kernel->handle, image->library, kernel->name);
	cuThreadExchangeStreamCaptureMode(&mode);
	return result;
}

static CUresult find(const void *stub, const struct kernel **out)
{
	CUresult result = CUDA_ERROR_INVALID_HANDLE;
	struct kernel **found;

	pthread_mutex_lock(&lock);
	found = tfind(&(struct kernel){ stub }, &kernels, by_stub);
	if (found) {
		result = (*found)->handle ? CUDA_SUCCESS : load(*found);
		*out = *found;
	}
	pthread_mutex_unlock(&lock);
	return result;
}

static CUresult launch(const cudaLaunchConfig_t *how, const void *stub, void **args)
{
	const CUlaunchConfig config = {
		how->gridDim.x,	       how->gridDim.y,	how->gridDim.z,
		how->blockDim.x,       how->blockDim.y, how->blockDim.z,
		how->dynamicSmemBytes, how->stream,	(CUlaunchAttribute *)how->attrs,
		how->numAttrs,
	};
	const struct kernel *kernel;
	CUresult result = find(stub, &kernel);

	/*
	 * spin_kernel is torch.cuda._sleep(). The double already delays all work as long as it can.
	 */
	if (result || strstr(kernel->name, "spin_kernel"))
		return result;
	return cuLaunchKernelEx(&config, (CUfunction)kernel->handle, args, NULL);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *func, void **args)
{
	return IN_CONTEXT(launch(config, func, args));
}

cudaError_t cudaLaunchKernel(const void *func, dim3 gridDim, dim3 blockDim, void **args,
			     size_t sharedMem, cudaStream_t stream)
{
	return cudaLaunchKernelExC(&(cudaLaunchConfig_t){ gridDim, blockDim, sharedMem, stream },
				   func, args);
}

cudaError_t __cudaGetKernel(cudaKernel_t *kernel, const void *stub)
{
	*kernel = (cudaKernel_t)stub;
	return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void **args,
			       size_t shared, cudaStream_t stream)
{
	return cudaLaunchKernel(kernel, grid, block, args, shared, stream);
}

unsigned int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream)
{
	if (depth == MAX_NESTED_LAUNCHES)
		errx(1, "kernel launches nest more than %d deep", MAX_NESTED_LAUNCHES);
	configurations[depth++] = (cudaLaunchConfig_t){ grid, block, shared, stream };
	return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared,
				       cudaStream_t *stream)
{
	const cudaLaunchConfig_t *how;

	if (!depth)
		return cudaErrorMissingConfiguration;
	how = &configurations[--depth];
	*grid = how->gridDim;
	*block = how->blockDim;
	*shared = how->dynamicSmemBytes;
	*stream = how->stream;
	return cudaSuccess;
}

static CUresult function_of(const void *stub, CUfunction *out)
{
	const struct kernel *kernel;

	return find(stub, &kernel) ?: cuKernelGetFunction(out, kernel->handle);
}

cudaError_t cudaFuncSetAttribute(const void *func, enum cudaFuncAttribute attr, int value)
{
	CUfunction function;

	return IN_CONTEXT(function_of(func, &function) ?:
				  cuFuncSetAttribute(function, (CUfunction_attribute)attr, value));
}

static int attribute(CUfunction_attribute which, CUfunction function)
{
	int value = 0;

	cuFuncGetAttribute(&value, which, function);
	return value;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attr, const void *func)
{
#define GET(name) attribute(CU_FUNC_ATTRIBUTE_##name, function)
	CUfunction function;
	CUresult result = runtime_context() ?: function_of(func, &function);

	if (!result)
		*attr = (struct cudaFuncAttributes){
			.maxThreadsPerBlock = GET(MAX_THREADS_PER_BLOCK),
			.numRegs = GET(NUM_REGS),
			.ptxVersion = GET(PTX_VERSION),
			.binaryVersion = GET(BINARY_VERSION),
			.maxDynamicSharedSizeBytes = GET(MAX_DYNAMIC_SHARED_SIZE_BYTES),
		};
	return runtime_result(result);
#undef GET
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *numBlocks, const void *func,
								   int blockSize,
								   size_t dynamicSMemSize,
								   unsigned int flags)
{
	*numBlocks = 1;
	return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *numBlocks, const void *func,
							  int blockSize, size_t dynamicSMemSize)
{
	return cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(numBlocks, func, blockSize,
								      dynamicSMemSize, 0);
}
