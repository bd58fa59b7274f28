// SPDX-License-Identifier: MIT
/* Loads modules and finds their kernels, both the application's and libgmm's built-in ones. */
#include "device/cuda/driver.h"
#include "device/cuda/kernels.h"

extern const char kernels_image[];

static int load_image(struct device *device, const void *image, void **module)
{
	CUmodule loaded;
	int ret = cuda_do(to_cuda(device), ModuleLoadData, &loaded, image);

	if (!ret)
		*module = loaded;
	return ret;
}

static void unload_image(struct device *device, void *module)
{
	cuda_release(to_cuda(device), ModuleUnload, module);
}

/* A launch reads as many bytes of arguments as the image declares, whatever the caller passed. */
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

static int find_kernel(struct device *device, void *module, const char *name, size_t args_size,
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

const struct device_module_ops cuda_module_ops = {
	.load_image = load_image,
	.unload_image = unload_image,
	.find_kernel = find_kernel,
};

static bool is_incompatible_image(CUresult result)
{
	return result == CUDA_ERROR_NO_BINARY_FOR_GPU || result == CUDA_ERROR_INVALID_IMAGE ||
	       result == CUDA_ERROR_INVALID_PTX || result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION ||
	       result == CUDA_ERROR_JIT_COMPILER_NOT_FOUND;
}

#define find_builtin(dev, name, args, out) \
	find_kernel(&(dev)->base, (dev)->module, name, sizeof(struct args), out)

/* A driver older than our toolkit may reject the image. Storage and I/O work without it. */
int cuda_load_builtin_kernels(struct cuda_device *dev)
{
	CUmodule module;
	CUresult result = cuda_call(dev, ModuleLoadData, &module, kernels_image);
	int ret = cuda_errno(dev, "cuModuleLoadData", result);

	if (is_incompatible_image(result)) {
		error_prefix("libgmm's kernels cannot run on %s; upgrade the driver, or build "
			     "libgmm with a toolkit and CUDA_ARCHS that match it",
			     dev->base.name);
		error_save(&dev->no_kernels, -EOPNOTSUPP);
		return 0;
	}
	if (!ret) {
		dev->module = module;
		ret = find_builtin(dev, "gmm_cast_few", cast_few_args, &dev->cast_few)		  ?:
			      find_builtin(dev, "gmm_cast_many", cast_many_args, &dev->cast_many) ?:
			      find_builtin(dev, "gmm_fill_elements", fill_args, &dev->fill)	  ?:
			      find_builtin(dev, "gmm_put_bytes", put_args, &dev->base.put)	  ?:
			      find_builtin(dev, "gmm_scan_tiles", scan_args, &dev->base.scan);
	}
	return ret ? fail_in(ret, "libgmm's kernels") : 0;
}
