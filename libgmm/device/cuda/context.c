// SPDX-License-Identifier: MIT
/* Opens a GPU, and gives out its modules. */
#include <stdio.h>

#include "device/cuda/cuda.h"
#include "device/cuda/foreign.h"
#include "device/cuda/kernels.h"
#include "device/cuda/memory.h"
#include "device/cuda/program.h"
#include "device/cuda/queue.h"

extern const char kernels_image[];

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
	cuda_release(to_cuda(device), ModuleUnload, module);
}

/* A launch reads as many bytes as the image says, whatever the caller believes. */
static int check_params(struct cuda_device *dev, CUfunction function, size_t args_size)
{
	const size_t wanted[] = { sizeof(uint64_t), args_size, 0 };

	for (size_t i = 0; i < ARRAY_SIZE(wanted); i++) {
		size_t offset, size;
		CUresult result = cuda_call(dev, FuncGetParamInfo, function, i, &offset, &size);

		if (result && result != CUDA_ERROR_INVALID_VALUE)
			return cuda_errno(dev, "cuFuncGetParamInfo", result);
		if ((result ? 0 : size) != wanted[i])
			return fail(
				-EINVAL,
				"its entry point does not take a count and a struct of %zu bytes",
				args_size);
	}
	return 0;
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
	*function = found;
	return dev->cu.FuncGetParamInfo ? check_params(dev, found, args_size) : 0;
}

static int cuda_synchronize(struct device *device)
{
	return cuda_do(to_cuda(device), CtxSynchronize);
}

static void cuda_close(struct device *device)
{
	struct cuda_device *dev = to_cuda(device);

	if (dev->module)
		cuda_unload_image(device, dev->module);
	if (dev->context)
		(void)cuda_insist(cuda_visit(dev, false, DevicePrimaryCtxRelease, dev->device));
	free(dev);
}

static const struct device_ops cuda_ops = {
	.close = cuda_close,
	.fault = cuda_fault,
	.synchronize = cuda_synchronize,
};

static const struct device_queue_ops cuda_queue_ops = {
	.create = cuda_queue_create,
	.destroy = cuda_queue_destroy,
	.submit = cuda_submit,
	.mark = cuda_mark,
	.follow = cuda_follow,
	.poll = cuda_poll,
	.wait = cuda_wait,
	.adopt = cuda_queue_adopt,
	.share = cuda_queue_share,
	.unshare = cuda_queue_unshare,
	.ready = cuda_queue_ready,
	.guard_capture = cuda_queue_trap,
	.unguard_capture = cuda_queue_untrap,
	.prepare = cuda_prepare,
	.unprepare = cuda_unprepare,
	.drop_executable = executable_put,
};

static const struct device_memory_ops cuda_memory_ops = {
	.alloc = cuda_alloc,
	.free = cuda_free,
	.reserve = cuda_reserve,
	.unreserve = cuda_unreserve,
	.map = cuda_map,
	.unmap = cuda_unmap,
	.identify = cuda_identify,
	.locate = cuda_locate,
	.pin = cuda_pin,
	.unpin = cuda_unpin,
	.alloc_pinned = cuda_alloc_pinned,
	.free_pinned = cuda_free_pinned,
};

static const struct device_module_ops cuda_module_ops = {
	.load_image = cuda_load_image,
	.unload_image = cuda_unload_image,
	.find_kernel = cuda_find_kernel,
};

static const struct device_graph_ops cuda_graph_ops = {
	.read_graph = cuda_read_graph,
	.find_originals = cuda_find_originals,
	.capture_position = cuda_capture_position,
	.build_graph = cuda_build_graph,
	.drop_graph = cuda_drop_graph,
	.find_image = cuda_find_image,
	.restore_function = cuda_restore_function,
};

#define without_context(dev, name, ...) \
	cuda_errno(dev, "cu" #name, cuda_visit(dev, false, name, __VA_ARGS__))

static int read_arch(struct cuda_device *dev)
{
	int major, minor;
	int ret = without_context(dev, DeviceGetAttribute, &major,
				  CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, dev->device);

	if (!ret)
		ret = without_context(dev, DeviceGetAttribute, &minor,
				      CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, dev->device);
	if (!ret)
		ret = without_context(dev, DeviceGetAttribute, &dev->base.processors,
				      CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, dev->device);
	if (!ret)
		ret = without_context(dev, DriverGetVersion, &dev->base.driver_version);
	if (!ret)
		snprintf(dev->base.arch, sizeof(dev->base.arch), "sm_%d%d", major, minor);
	return ret;
}

static int attach(struct cuda_device *dev)
{
	CUcontext context;
	int count, ret;

	ret = without_context(dev, DeviceGetCount, &count);
	if (ret)
		return ret;
	if (dev->ordinal >= count)
		return fail(-ENODEV, "the driver finds %d GPU%s", count, count == 1 ? "" : "s");

	ret = without_context(dev, DeviceGet, &dev->device, dev->ordinal);
	if (!ret)
		ret = without_context(dev, DeviceGetName, dev->base.model,
				      sizeof(dev->base.model) - 1, dev->device);
	if (!ret)
		ret = read_arch(dev);
	if (!ret)
		ret = without_context(dev, DevicePrimaryCtxRetain, &context, dev->device);
	if (ret)
		return ret;
	dev->context = context;
	return without_context(dev, CtxGetId, context, &dev->context_id);
}

static bool image_does_not_suit(CUresult result)
{
	return result == CUDA_ERROR_NO_BINARY_FOR_GPU || result == CUDA_ERROR_INVALID_IMAGE ||
	       result == CUDA_ERROR_INVALID_PTX || result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION ||
	       result == CUDA_ERROR_JIT_COMPILER_NOT_FOUND;
}

/* A driver older than our toolkit may refuse the image. Storage and I/O do without it. */
static int load_own_kernels(struct cuda_device *dev)
{
	CUmodule module;
	CUresult result = cuda_call(dev, ModuleLoadData, &module, kernels_image);
	int ret = cuda_errno(dev, "cuModuleLoadData", result);

	if (image_does_not_suit(result)) {
		error_prefix("libgmm's kernels do not suit %s; upgrade the driver, or build libgmm "
			     "with a toolkit and CUDA_ARCHS that match it",
			     dev->base.name);
		error_keep(&dev->no_kernels, -EOPNOTSUPP);
		return 0;
	}
	if (!ret) {
		dev->module = module;
		ret = cuda_find_kernel(&dev->base, module, "gmm_cast_few",
				       sizeof(struct cast_few_args), &dev->cast_few);
	}
	if (!ret)
		ret = cuda_find_kernel(&dev->base, module, "gmm_cast_many",
				       sizeof(struct cast_many_args), &dev->cast_many);
	if (!ret)
		ret = cuda_find_kernel(&dev->base, module, "gmm_fill_elements",
				       sizeof(struct fill_args), &dev->fill);
	if (!ret)
		ret = cuda_find_kernel(&dev->base, module, "gmm_put_bytes", sizeof(struct put_args),
				       &dev->base.put);
	return ret ? fail_in(ret, "libgmm's kernels") : 0;
}

int cuda_open(void *driver, int ordinal, struct workers *workers, struct device **out)
{
	struct cuda_device *dev = calloc(1, sizeof(*dev));
	int ret;

	if (!dev)
		return no_memory();
	dev->base.ops = &cuda_ops;
	dev->base.queues = &cuda_queue_ops;
	dev->base.memory = &cuda_memory_ops;
	dev->base.modules = &cuda_module_ops;
	dev->base.graphs = &cuda_graph_ops;
	dev->base.is_gpu = true;
	dev->base.workers = workers;
	dev->ordinal = ordinal;
	snprintf(dev->base.name, sizeof(dev->base.name), "cuda:%d", ordinal);

	ret = driver_resolve(driver, &dev->cu);
	if (!ret)
		ret = attach(dev);
	if (!ret)
		ret = cuda_survey_memory(dev);
	if (!ret)
		ret = load_own_kernels(dev);
	if (ret) {
		cuda_close(&dev->base);
		return ret;
	}
	*out = &dev->base;
	return 0;
}
