// SPDX-License-Identifier: GPL-2.0
/*
 * Queries and attributes of CUfunction and CUkernel. A cuFunc*() call rejects a CUkernel, and a
 * cuKernel*() call rejects a CUfunction.
 */
#include <limits.h>

#include "work.h"

#define FIXED(name, value) [CU_FUNC_ATTRIBUTE_##name] = { value, 0, -1 }
#define RANGE(name, value, low, high) [CU_FUNC_ATTRIBUTE_##name] = { value, low, high }

static const struct {
	int initial;
	int low;
	int high;
} rules[CU_FUNC_ATTRIBUTE_MAX] = {
	FIXED(MAX_THREADS_PER_BLOCK, MAX_BLOCK_THREADS),
	FIXED(SHARED_SIZE_BYTES, 0),
	FIXED(CONST_SIZE_BYTES, 0),
	FIXED(LOCAL_SIZE_BYTES, 0),
	FIXED(NUM_REGS, 32),
	FIXED(PTX_VERSION, COMPUTE_CAPABILITY),
	FIXED(BINARY_VERSION, COMPUTE_CAPABILITY),
	FIXED(CACHE_MODE_CA, 0),
	FIXED(CLUSTER_SIZE_MUST_BE_SET, 0),
	RANGE(MAX_DYNAMIC_SHARED_SIZE_BYTES, MAX_SHARED_BYTES, 0, MAX_SHARED_BYTES_OPTIN),
	RANGE(PREFERRED_SHARED_MEMORY_CARVEOUT, -1, -1, 100),
	RANGE(REQUIRED_CLUSTER_WIDTH, 0, 0, INT_MAX),
	RANGE(REQUIRED_CLUSTER_HEIGHT, 0, 0, INT_MAX),
	RANGE(REQUIRED_CLUSTER_DEPTH, 0, 0, INT_MAX),
	RANGE(NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 0, 0, 1),
	RANGE(CLUSTER_SCHEDULING_POLICY_PREFERENCE, 0, 0,
	      CU_CLUSTER_SCHEDULING_POLICY_LOAD_BALANCING),
};

static int kernel_attribute(const struct kernel *kernel, CUdevice device,
			    CUfunction_attribute attribute)
{
	const struct settings *settings = &kernel->settings[device];

	return settings->set[attribute] ? settings->values[attribute] : rules[attribute].initial;
}

/* A function's own setting overrides its kernel's, whichever came first. */
int function_attribute(const struct function *function, CUfunction_attribute attribute)
{
	if (function->settings.set[attribute])
		return function->settings.values[attribute];
	return kernel_attribute(function->kernel, function->module->context->device, attribute);
}

static CUresult check(const void *object, CUfunction_attribute attribute)
{
	if (!object)
		return CUDA_ERROR_INVALID_HANDLE;
	return attribute < CU_FUNC_ATTRIBUTE_MAX ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static CUresult set(struct settings *settings, CUfunction_attribute attribute, int value)
{
	if (value < rules[attribute].low || value > rules[attribute].high)
		return CUDA_ERROR_INVALID_VALUE;
	settings->values[attribute] = value;
	settings->set[attribute] = true;
	return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *pi, CUfunction_attribute attrib, CUfunction hfunc)
{
	return CALL(NEED_CONTEXT, check(function_get(hfunc), attrib) ?:
					  PUT(pi, function_attribute(function_get(hfunc), attrib)));
}

CUresult cuFuncSetAttribute(CUfunction hfunc, CUfunction_attribute attrib, int value)
{
	return CALL(NEED_CONTEXT, check(function_get(hfunc), attrib) ?:
					  set(&function_get(hfunc)->settings, attrib, value));
}

CUresult cuKernelGetAttribute(int *pi, CUfunction_attribute attrib, CUkernel kernel, CUdevice dev)
{
	return CALL(NEED_NO_FAULT,
		    device_check(dev)			      ?:
			    check(kernel_get(kernel), attrib) ?:
			    PUT(pi, kernel_attribute(kernel_get(kernel), dev, attrib)));
}

CUresult cuKernelSetAttribute(CUfunction_attribute attrib, int val, CUkernel kernel, CUdevice dev)
{
	return CALL(NEED_NO_FAULT, device_check(dev)			     ?:
					   check(kernel_get(kernel), attrib) ?:
					   set(&kernel_get(kernel)->settings[dev], attrib, val));
}

static const struct kernel *kernel_of(CUfunction handle)
{
	const struct function *function = function_get(handle);

	return function ? function->kernel : NULL;
}

static CUresult get_name(const char **out, const struct kernel *kernel)
{
	return kernel ? PUT(out, kernel->name) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuFuncGetName(const char **name, CUfunction hfunc)
{
	return CALL(NEED_CONTEXT, get_name(name, kernel_of(hfunc)));
}

CUresult cuKernelGetName(const char **name, CUkernel hfunc)
{
	return CALL(NEED_NO_FAULT, get_name(name, kernel_get(hfunc)));
}

static CUresult get_param_info(const struct kernel *kernel, size_t index, size_t *offset,
			       size_t *size)
{
	if (!kernel)
		return CUDA_ERROR_INVALID_HANDLE;
	if (!offset || index >= kernel->param_count)
		return CUDA_ERROR_INVALID_VALUE;
	*offset = kernel->params[index].offset;
	if (size)
		*size = kernel->params[index].size;
	return CUDA_SUCCESS;
}

CUresult cuFuncGetParamInfo(CUfunction func, size_t paramIndex, size_t *paramOffset,
			    size_t *paramSize)
{
	return CALL(NEED_CONTEXT,
		    get_param_info(kernel_of(func), paramIndex, paramOffset, paramSize));
}

CUresult cuKernelGetParamInfo(CUkernel kernel, size_t paramIndex, size_t *paramOffset,
			      size_t *paramSize)
{
	return CALL(NEED_NO_FAULT,
		    get_param_info(kernel_get(kernel), paramIndex, paramOffset, paramSize));
}

static CUresult get_module(CUmodule *out, const struct function *function)
{
	return function ? PUT(out, function->module->handle) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuFuncGetModule(CUmodule *hmod, CUfunction hfunc)
{
	return CALL(NEED_CONTEXT, get_module(hmod, function_get(hfunc)));
}

static CUresult get_function(CUfunction *out, const struct kernel *kernel)
{
	if (!kernel)
		return CUDA_ERROR_INVALID_HANDLE;
	return PUT(out, kernel_function(kernel, context_current())->handle);
}

CUresult cuKernelGetFunction(CUfunction *pFunc, CUkernel kernel)
{
	return CALL(NEED_CONTEXT, get_function(pFunc, kernel_get(kernel)));
}

#if CUDA_VERSION >= 12050
static CUresult get_library(CUlibrary *out, const struct kernel *kernel)
{
	return kernel ? PUT(out, kernel->library) : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuKernelGetLibrary(CUlibrary *pLib, CUkernel kernel)
{
	return CALL(NEED_NO_FAULT, get_library(pLib, kernel_get(kernel)));
}
#endif
