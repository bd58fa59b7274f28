// SPDX-License-Identifier: GPL-2.0
/* Kernel launches: validating the parameters and building the operation. */
#include <limits.h>
#include <string.h>
#include <sys/param.h>

#include "work.h"

extern const struct emulated_kernel *const emulated_start[] __asm__("__start_emulated_kernels");
extern const struct emulated_kernel *const emulated_stop[] __asm__("__stop_emulated_kernels");

static bool params_match(const struct emulated_kernel *emulated, const struct kernel *kernel)
{
	if (kernel->param_count != emulated->param_count)
		return false;
	for (size_t i = 0; i < emulated->param_count; i++)
		if (kernel->params[i].size != emulated->sizes[i])
			return false;
	return true;
}

static const struct emulated_kernel *find_emulated(const struct kernel *kernel)
{
	for (const struct emulated_kernel *const *at = emulated_start; at < emulated_stop; at++) {
		if (strcmp((*at)->name, kernel->name) != 0)
			continue;
		if (!params_match(*at, kernel))
			die("kernel %s: the image and the emulation take different arguments",
			    kernel->name);
		return *at;
	}
	if (config.empty_kernels)
		return NULL;
	die("kernel %s cannot be emulated; define it in a file that tests/double/build.mk lists",
	    kernel->name);
}

static bool dim_fits(struct launch_dim dim, unsigned int x, unsigned int y, unsigned int z)
{
	return dim.x && dim.y && dim.z && dim.x <= x && dim.y <= y && dim.z <= z;
}

/* Returns the buffer in @extra, or NULL if there is none or its size is not @wanted. */
static const void *extra_buffer(void *const *extra, size_t wanted)
{
	const size_t *size = NULL;
	const void *buffer = NULL;

	for (; extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
		if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER)
			buffer = extra[1];
		else if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE)
			size = extra[1];
		else
			return NULL;
	}
	return size && *size == wanted ? buffer : NULL;
}

/* Lays the arguments out as the kernel does, with junk between them. */
static CUresult with_arguments(const struct op *model, const CUDA_KERNEL_NODE_PARAMS *params,
			       struct op **out)
{
	const struct kernel *kernel = model->launch.function->kernel;
	size_t size = kernel_args_size(kernel), words = howmany(size, sizeof(uint64_t));
	const void *buffer = params->extra ? extra_buffer(params->extra, size) : NULL;

	if (params->extra ? !buffer || params->kernelParams : size && !params->kernelParams)
		return CUDA_ERROR_INVALID_VALUE;
	*out = op_new(model, words);
	memset((*out)->args, JUNK, words * sizeof(uint64_t));
	if (buffer)
		memcpy((*out)->args, buffer, size);
	for (size_t i = 0; params->kernelParams && i < kernel->param_count; i++)
		memcpy((char *)(*out)->args + kernel->params[i].offset, params->kernelParams[i],
		       kernel->params[i].size);
	return CUDA_SUCCESS;
}

/* "func" may be a CUfunction or a CUkernel. "kern" and "ctx" are used only if it is NULL. */
static const struct function *function_of(const CUDA_KERNEL_NODE_PARAMS *params)
{
	const struct kernel *kernel = kernel_get((CUkernel)params->func ?: params->kern);
	CUcontext context = !params->func && params->ctx ? params->ctx : context_current();

	if (!kernel)
		return function_get(params->func);
	return context_check(context) ? NULL : kernel_function(kernel, context);
}

/* @attributes are those of the node or the launch. The parameters are checked against them. */
CUresult launch_from_params(const CUDA_KERNEL_NODE_PARAMS *params,
			    const struct attributes *attributes, struct op **out)
{
	struct op model = { .kind = OP_LAUNCH };
	const struct function *function;
	struct launch_dim grid, block;

	if (!params)
		return CUDA_ERROR_INVALID_VALUE;
	grid = (struct launch_dim){ params->gridDimX, params->gridDimY, params->gridDimZ };
	block = (struct launch_dim){ params->blockDimX, params->blockDimY, params->blockDimZ };
	function = function_of(params);
	if (!function)
		return CUDA_ERROR_INVALID_HANDLE;
	if (!dim_fits(grid, INT_MAX, MAX_GRID_YZ, MAX_GRID_YZ) ||
	    !dim_fits(block, MAX_BLOCK_THREADS, MAX_BLOCK_THREADS, MAX_BLOCK_Z) ||
	    block.x * block.y * block.z > MAX_BLOCK_THREADS ||
	    params->sharedMemBytes >
		    (unsigned int)function_attribute(
			    function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES))
		return CUDA_ERROR_INVALID_VALUE;

	model.launch = (struct launch){
		.emulated = find_emulated(function->kernel),
		.module = function->module->number,
		.context = function->module->context,
		.grid = grid,
		.block = block,
		.function = function,
		.func = params->func,
		.shared_bytes = params->sharedMemBytes,
		.packed = params->extra,
		.attributes = *attributes,
	};
	return attributes_check(&model.launch) ?: with_arguments(&model, params, out);
}

/* Fills in the attributes of @launch, and whether it is programmatic. */
static CUresult read_attributes(const CUlaunchConfig *how, struct launch *launch)
{
	CUresult result = how->numAttrs && !how->attrs ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;

	for (unsigned int i = 0; !result && i < how->numAttrs; i++) {
		const CUlaunchAttribute *at = &how->attrs[i];

		if (at->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT ||
		    at->id == CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT)
			die("events that a launch records are not modelled");
		if (at->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
			launch->programmatic = at->value.programmaticStreamSerializationAllowed;
		else if (at->id != CU_LAUNCH_ATTRIBUTE_IGNORE)
			result = attribute_set(launch, at->id, &at->value);
	}
	return result;
}

static CUresult launch_kernel(const CUlaunchConfig *how, CUfunction handle, void **each,
			      void **extra)
{
	const CUDA_KERNEL_NODE_PARAMS params = {
		.func = handle,
		.gridDimX = how->gridDimX,
		.gridDimY = how->gridDimY,
		.gridDimZ = how->gridDimZ,
		.blockDimX = how->blockDimX,
		.blockDimY = how->blockDimY,
		.blockDimZ = how->blockDimZ,
		.sharedMemBytes = how->sharedMemBytes,
		.kernelParams = each,
		.extra = extra,
	};
	struct launch requested = { .attributes = default_attributes };
	const struct function *function = function_of(&params);
	struct stream *stream;
	CUresult result = stream_use(how->hStream, &stream) ?: read_attributes(how, &requested);
	struct op *op;

	if (result)
		return result;
	if (!function || function->module->context != stream->context ||
	    stream->context != context_current())
		return CUDA_ERROR_INVALID_HANDLE;
	if (requested.attributes.device_updatable && !stream->capture)
		return CUDA_ERROR_INVALID_VALUE;
	result = launch_from_params(&params, &requested.attributes, &op);
	if (result)
		return result;
	op->launch.programmatic = requested.programmatic;
	return stream_submit(stream, op);
}

CUresult cuLaunchKernel(CUfunction f, unsigned int gridDimX, unsigned int gridDimY,
			unsigned int gridDimZ, unsigned int blockDimX, unsigned int blockDimY,
			unsigned int blockDimZ, unsigned int sharedMemBytes, CUstream hStream,
			void **kernelParams, void **extra)
{
	const CUlaunchConfig how = { gridDimX,	gridDimY,  gridDimZ,	   blockDimX,
				     blockDimY, blockDimZ, sharedMemBytes, hStream };

	return CALL(NEED_CONTEXT, launch_kernel(&how, f, kernelParams, extra));
}

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): "config" is taken. */
CUresult cuLaunchKernelEx(const CUlaunchConfig *how, CUfunction f, void **kernelParams,
			  void **extra)
{
	return CALL(NEED_CONTEXT,
		    how ? launch_kernel(how, f, kernelParams, extra) : CUDA_ERROR_INVALID_VALUE);
}
