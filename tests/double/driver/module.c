// SPDX-License-Identifier: GPL-2.0
/* Modules. Work refers to one by a number that never repeats. */
#include <stdlib.h>
#include <string.h>

#include "work.h"

static const struct handle_type function_type = { .part = true };
static struct module *modules;

static void module_release(void *object)
{
	struct module *module = object, **link = &modules;

	if (queue_uses_module(module->number))
		die("%s: queued work still needs the module; wait first",
		    module->library ? "cuLibraryUnload" : "cuModuleUnload");
	while (*link != module)
		link = &(*link)->next;
	*link = module->next;
	for (size_t i = module->count; i--;)
		handle_free(&function_type, module->functions[i].handle);
	if (!module->library)
		kernels_free(module->kernels);
	free(module);
}

static const struct handle_type module_type = { .release = module_release };
static const struct handle_type library_module_type = { .release = module_release,
							.implicit = true };

bool module_is_loaded(uint64_t number)
{
	for (const struct module *module = modules; module; module = module->next)
		if (module->number == number)
			return true;
	return false;
}

struct function *function_get(CUfunction handle)
{
	return handle_get(&function_type, handle);
}

static struct module *module_new(CUlibrary library, struct kernel *kernels, CUcontext context)
{
	static uint64_t last_number;
	struct function *function;
	struct module *module;
	size_t count = 0;

	for (const struct kernel *kernel = kernels; kernel; kernel = kernel->next)
		count++;
	module = xcalloc(sizeof(*module) + count * sizeof(*function));
	*module = (struct module){ modules, ++last_number, NULL, context, library, kernels, count };
	module->handle = handle_new(library ? &library_module_type : &module_type, module);
	handle_move(module->handle, context);
	modules = module;

	function = module->functions;
	for (const struct kernel *kernel = kernels; kernel; kernel = kernel->next, function++)
		*function =
			(struct function){ kernel, module, handle_new(&function_type, function) };
	return module;
}

/* A library is loaded into a context on first use. */
struct module *module_of_library(CUlibrary library, struct kernel *kernels, CUcontext context)
{
	for (struct module *module = modules; module; module = module->next)
		if (module->library == library && module->context == context)
			return module;
	return module_new(library, kernels, context);
}

void module_free_all(CUlibrary library)
{
	for (struct module *module = modules, *next; module; module = next) {
		next = module->next;
		if (module->library == library)
			handle_free(&library_module_type, module->handle);
	}
}

static CUresult load(CUmodule *out, const void *image, const char *path)
{
	CUresult result = out ? capture_check_maybe_unsafe() : CUDA_ERROR_INVALID_VALUE;
	struct kernel *kernels;

	result = result ?: path ? image_parse_file(path, &kernels) : image_parse(image, &kernels);
	if (!result)
		*out = module_new(NULL, kernels, context_current())->handle;
	return result;
}

CUresult cuModuleLoad(CUmodule *module, const char *fname)
{
	return CALL(NEED_CONTEXT, load(module, NULL, fname));
}

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
	return CALL(NEED_CONTEXT, load(module, image, NULL));
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned int numOptions,
			    CUjit_option *options, void **optionValues)
{
	return CALL(NEED_CONTEXT, image_check_options(numOptions, options, optionValues) ?:
					  load(module, image, NULL));
}

CUresult cuModuleLoadFatBinary(CUmodule *module, const void *fatCubin)
{
	return CALL(NEED_CONTEXT, load(module, fatCubin, NULL));
}

static CUresult module_unload(CUmodule handle)
{
	if (handle_get(&library_module_type, handle))
		return CUDA_ERROR_NOT_PERMITTED;
	return handle_free(&module_type, handle) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuModuleUnload(CUmodule hmod)
{
	return CALL(NEED_CONTEXT, capture_check_unsafe() ?: module_unload(hmod));
}

static CUresult get_function(CUfunction *out, CUmodule handle, const char *name)
{
	const struct module *module =
		handle_get(&module_type, handle) ?: handle_get(&library_module_type, handle);

	if (!out || !name)
		return CUDA_ERROR_INVALID_VALUE;
	if (!module)
		return CUDA_ERROR_INVALID_HANDLE;
	for (size_t i = 0; i < module->count; i++)
		if (!strcmp(module->functions[i].kernel->name, name))
			return PUT(out, module->functions[i].handle);
	return CUDA_ERROR_NOT_FOUND;
}

CUresult cuModuleGetFunction(CUfunction *hfunc, CUmodule hmod, const char *name)
{
	return CALL(NEED_CONTEXT, get_function(hfunc, hmod, name));
}
