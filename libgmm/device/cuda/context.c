// SPDX-License-Identifier: MIT
/* Opens a GPU, and gives out its memory and modules. */
#include <stdio.h>

#include "device/cuda/cuda.h"
#include "device/cuda/driver.h"
#include "device/cuda/kernels.h"
#include "device/cuda/queue.h"

extern const char kernels_image[];

static int cuda_alloc(struct device *device, size_t size, void **out)
{
	CUdeviceptr addr;
	int ret = cuda_do(to_cuda(device), MemAlloc, &addr, size);

	if (!ret)
		*out = (void *)(uintptr_t)addr;
	return ret;
}

static void cuda_free(struct device *device, void *addr)
{
	cuda_call(to_cuda(device), MemFree, (uintptr_t)addr);
}

static int cuda_pin(struct device *device, void *addr, size_t size, bool readonly)
{
	struct cuda_device *dev = to_cuda(device);
	unsigned int flags =
		CU_MEMHOSTREGISTER_PORTABLE | (readonly ? CU_MEMHOSTREGISTER_READ_ONLY : 0);
	CUresult result = cuda_call(dev, MemHostRegister, addr, size, flags);
	int ret = cuda_errno(dev, "cuMemHostRegister", result);

	return result == CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED ? -EEXIST : ret;
}

static void cuda_unpin(struct device *device, void *addr)
{
	cuda_call(to_cuda(device), MemHostUnregister, addr);
}

static int cuda_load_image(struct device *device, const void *image, void **module)
{
	CUmodule loaded;
	int ret = cuda_do(to_cuda(device), ModuleLoadData, &loaded, image);

	if (!ret)
		*module = loaded;
	return ret;
}

static void cuda_unload_image(struct device *device, void *module)
{
	cuda_call(to_cuda(device), ModuleUnload, module);
}

/* A launch reads as many bytes as the image says, whatever the caller believes. */
static bool takes_count_and_args(struct cuda_device *dev, CUfunction function, size_t args_size)
{
	size_t offset, size;

	return !cuda_call(dev, FuncGetParamInfo, function, 0, &offset, &size) &&
	       size == sizeof(uint64_t) &&
	       !cuda_call(dev, FuncGetParamInfo, function, 1, &offset, &size) &&
	       size == args_size && cuda_call(dev, FuncGetParamInfo, function, 2, &offset, &size);
}

static int cuda_find_kernel(struct device *device, void *module, const char *name, size_t args_size,
			    void **function)
{
	struct cuda_device *dev = to_cuda(device);
	CUfunction found;
	CUresult result = cuda_call(dev, ModuleGetFunction, &found, module, name);

	if (result == CUDA_ERROR_NOT_FOUND)
		return fail(-ENOENT, "its image has no entry point of that name");
	if (result)
		return cuda_errno(dev, "cuModuleGetFunction", result);
	if (dev->cu.FuncGetParamInfo && !takes_count_and_args(dev, found, args_size))
		return fail(-EINVAL,
			    "its entry point does not take a count and a struct of %zu bytes",
			    args_size);
	*function = found;
	return 0;
}

static void cuda_close(struct device *device)
{
	struct cuda_device *dev = to_cuda(device);

	if (dev->module)
		cuda_unload_image(device, dev->module);
	if (dev->context)
		dev->cu.DevicePrimaryCtxRelease(dev->device);
	free(dev);
}

static const struct device_ops cuda_ops = {
	.close = cuda_close,
	.queue_create = cuda_queue_create,
	.queue_destroy = cuda_queue_destroy,
	.submit = cuda_submit,
	.poll = cuda_poll,
	.wait = cuda_wait,
	.prepare = cuda_prepare,
	.unprepare = cuda_unprepare,
	.alloc = cuda_alloc,
	.free = cuda_free,
	.pin = cuda_pin,
	.unpin = cuda_unpin,
	.load_image = cuda_load_image,
	.unload_image = cuda_unload_image,
	.find_kernel = cuda_find_kernel,
};

#define without_context(dev, name, ...) cuda_errno(dev, "cu" #name, (dev)->cu.name(__VA_ARGS__))

static int attach(struct cuda_device *dev, int ordinal)
{
	CUcontext context;
	int count, ret;

	ret = without_context(dev, DeviceGetCount, &count);
	if (ret)
		return ret;
	if (ordinal >= count)
		return fail(-ENODEV, "the driver finds %d GPU%s", count, count == 1 ? "" : "s");

	ret = without_context(dev, DeviceGet, &dev->device, ordinal);
	if (!ret)
		ret = without_context(dev, DeviceGetName, dev->base.model,
				      sizeof(dev->base.model) - 1, dev->device);
	if (!ret)
		ret = without_context(dev, DevicePrimaryCtxRetain, &context, dev->device);
	if (!ret)
		dev->context = context;
	return ret;
}

static int load_own_kernels(struct cuda_device *dev)
{
	int ret = cuda_load_image(&dev->base, kernels_image, &dev->module);

	if (!ret)
		ret = cuda_find_kernel(&dev->base, dev->module, "gmm_cast_bf16",
				       sizeof(struct cast_args), &dev->cast);
	if (!ret)
		ret = cuda_find_kernel(&dev->base, dev->module, "gmm_fill_elements",
				       sizeof(struct fill_args), &dev->fill);
	return ret ? fail_in(ret, "libgmm's kernels (see CUDA_ARCHS in the Makefile)") : 0;
}

int cuda_open(void *driver, int ordinal, struct workers *workers, struct device **out)
{
	struct cuda_device *dev = calloc(1, sizeof(*dev));
	int ret;

	if (!dev)
		return no_memory();
	dev->base.ops = &cuda_ops;
	dev->base.workers = workers;
	snprintf(dev->base.name, sizeof(dev->base.name), "cuda:%d", ordinal);

	ret = driver_resolve(driver, &dev->cu);
	if (!ret)
		ret = attach(dev, ordinal);
	if (!ret)
		ret = load_own_kernels(dev);
	if (ret) {
		cuda_close(&dev->base);
		return ret;
	}
	*out = &dev->base;
	return 0;
}
