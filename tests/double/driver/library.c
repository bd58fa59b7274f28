// SPDX-License-Identifier: GPL-2.0
/* Libraries: images that belong to no context. Each context that uses one gets a module for it. */
#include <stdlib.h>
#include <string.h>

#include "work.h"

struct library {
	CUlibrary handle;
	struct kernel *kernels;
};

static const struct handle_type kernel_type = { .part = true };

static void library_release(void *object)
{
	struct library *library = object;

	module_free_all(library->handle);
	for (const struct kernel *kernel = library->kernels; kernel; kernel = kernel->next)
		handle_free(&kernel_type, kernel->handle);
	kernels_free(library->kernels);
	free(library);
}

static const struct handle_type library_type = { .release = library_release, .global = true };

struct kernel *kernel_get(CUkernel handle)
{
	return handle_get(&kernel_type, handle);
}

struct function *kernel_function(const struct kernel *kernel, CUcontext context)
{
	const struct library *library = handle_get(&library_type, kernel->library);
	struct module *module = module_of_library(library->handle, library->kernels, context);
	struct function *function = module->functions;

	while (function->kernel != kernel)
		function++;
	return function;
}

static CUresult check_options(const CUjit_option *jit, void **jit_values, unsigned int jit_count,
			      const CUlibraryOption *options, void **values, unsigned int count)
{
	for (unsigned int i = 0; i < count; i++)
		if (!options || !values || options[i] >= CU_LIBRARY_NUM_OPTIONS)
			return CUDA_ERROR_INVALID_VALUE;
	return image_check_options(jit_count, jit, jit_values);
}

static CUresult load(CUlibrary *out, const void *image, const char *path)
{
	CUresult result = out ? capture_check_maybe_unsafe() : CUDA_ERROR_INVALID_VALUE;
	struct library *library;
	struct kernel *kernels;

	result = result ?: path ? image_parse_file(path, &kernels) : image_parse(image, &kernels);
	if (result)
		return result;
	library = xcalloc(sizeof(*library));
	*library = (struct library){ handle_new(&library_type, library), kernels };
	for (struct kernel *kernel = kernels; kernel; kernel = kernel->next) {
		kernel->handle = handle_new(&kernel_type, kernel);
		kernel->library = library->handle;
	}
	*out = library->handle;
	return CUDA_SUCCESS;
}

CUresult cuLibraryLoadData(CUlibrary *library, const void *code, CUjit_option *jitOptions,
			   void **jitOptionsValues, unsigned int numJitOptions,
			   CUlibraryOption *libraryOptions, void **libraryOptionValues,
			   unsigned int numLibraryOptions)
{
	CUresult checked = check_options(jitOptions, jitOptionsValues, numJitOptions,
					 libraryOptions, libraryOptionValues, numLibraryOptions);

	return CALL(NEED_NO_FAULT, checked ?: load(library, code, NULL));
}

CUresult cuLibraryLoadFromFile(CUlibrary *library, const char *fileName, CUjit_option *jitOptions,
			       void **jitOptionsValues, unsigned int numJitOptions,
			       CUlibraryOption *libraryOptions, void **libraryOptionValues,
			       unsigned int numLibraryOptions)
{
	CUresult checked = check_options(jitOptions, jitOptionsValues, numJitOptions,
					 libraryOptions, libraryOptionValues, numLibraryOptions);

	return CALL(NEED_NO_FAULT, checked ?: load(library, NULL, fileName));
}

static CUresult unload(CUlibrary handle)
{
	return handle_free(&library_type, handle) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLibraryUnload(CUlibrary library)
{
	return CALL(NEED_NO_FAULT, capture_check_unsafe() ?: unload(library));
}

static CUresult get_kernel(CUkernel *out, const struct library *library, const char *name)
{
	if (!out || !name)
		return CUDA_ERROR_INVALID_VALUE;
	if (!library)
		return CUDA_ERROR_INVALID_HANDLE;
	for (const struct kernel *kernel = library->kernels; kernel; kernel = kernel->next)
		if (!strcmp(kernel->name, name))
			return PUT(out, kernel->handle);
	return CUDA_ERROR_NOT_FOUND;
}

CUresult cuLibraryGetKernel(CUkernel *pKernel, CUlibrary library, const char *name)
{
	return CALL(NEED_NO_FAULT, get_kernel(pKernel, handle_get(&library_type, library), name));
}

static CUresult get_module(CUmodule *out, const struct library *library)
{
	if (!library)
		return CUDA_ERROR_INVALID_HANDLE;
	return PUT(out,
		   module_of_library(library->handle, library->kernels, context_current())->handle);
}

CUresult cuLibraryGetModule(CUmodule *pMod, CUlibrary library)
{
	return CALL(NEED_CONTEXT, get_module(pMod, handle_get(&library_type, library)));
}
