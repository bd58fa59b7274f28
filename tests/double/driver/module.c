// SPDX-License-Identifier: GPL-2.0
/* Modules and their functions. Work refers to a module by a number that never repeats. */
#include <stdlib.h>
#include <string.h>

#include "work.h"

struct module {
	struct module *next;
	uint64_t number;
	struct function *functions;
};

static const struct handle_type function_type = { .part = true };
static struct module *modules;

static void functions_free(struct function *function)
{
	while (function) {
		struct function *next = function->next;

		handle_free(&function_type, function->handle);
		free(function->params);
		free(function->name);
		free(function);
		function = next;
	}
}

static void module_release(void *object)
{
	struct module *module = object, **link = &modules;

	if (queue_uses_module(module->number))
		die("cuModuleUnload: queued work still needs the module; wait first");
	while (*link != module)
		link = &(*link)->next;
	*link = module->next;
	functions_free(module->functions);
	free(module);
}

static const struct handle_type module_type = { .release = module_release };

bool module_is_loaded(uint64_t number)
{
	for (const struct module *module = modules; module; module = module->next)
		if (module->number == number)
			return true;
	return false;
}

const struct function *function_get(CUfunction handle)
{
	return handle_get(&function_type, handle);
}

static CUresult module_load(CUmodule *out, const void *image)
{
	static uint64_t last_number;
	struct function *functions = NULL;
	struct module *module;
	CUresult result;

	if (!out || !image)
		return CUDA_ERROR_INVALID_VALUE;
	result = image_parse(image, &functions);
	if (result) {
		functions_free(functions);
		return result;
	}

	module = xcalloc(sizeof(*module));
	*module = (struct module){ modules, ++last_number, functions };
	modules = module;
	*out = handle_new(&module_type, module);
	for (struct function *function = functions; function; function = function->next) {
		function->module = module->number;
		function->context = context_current();
		function->handle = handle_new(&function_type, function);
	}
	return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
	return CALL(NEED_CONTEXT, capture_bars_doubtful() ?: module_load(module, image));
}

static CUresult module_unload(CUmodule handle)
{
	return handle_free(&module_type, handle) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuModuleUnload(CUmodule hmod)
{
	return CALL(NEED_CONTEXT, capture_bars_unsafe() ?: module_unload(hmod));
}

static CUresult get_function(CUfunction *out, CUmodule handle, const char *name)
{
	const struct module *module = handle_get(&module_type, handle);

	if (!out || !name)
		return CUDA_ERROR_INVALID_VALUE;
	if (!module)
		return CUDA_ERROR_INVALID_HANDLE;
	for (const struct function *function = module->functions; function;
	     function = function->next) {
		if (!strcmp(function->name, name)) {
			*out = function->handle;
			return CUDA_SUCCESS;
		}
	}
	return CUDA_ERROR_NOT_FOUND;
}

CUresult cuModuleGetFunction(CUfunction *hfunc, CUmodule hmod, const char *name)
{
	return CALL(NEED_CONTEXT, get_function(hfunc, hmod, name));
}

static CUresult get_name(const char **out, const struct function *function)
{
	return function ? PUT(out, function->name) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuFuncGetName(const char **name, CUfunction hfunc)
{
	return CALL(NEED_CONTEXT, get_name(name, function_get(hfunc)));
}

static CUresult get_param_info(CUfunction handle, size_t index, size_t *offset, size_t *size)
{
	const struct function *function = function_get(handle);

	if (!function)
		return CUDA_ERROR_INVALID_HANDLE;
	if (!offset || index >= function->param_count)
		return CUDA_ERROR_INVALID_VALUE;
	*offset = function->params[index].offset;
	if (size)
		*size = function->params[index].size;
	return CUDA_SUCCESS;
}

CUresult cuFuncGetParamInfo(CUfunction func, size_t paramIndex, size_t *paramOffset,
			    size_t *paramSize)
{
	return CALL(NEED_CONTEXT, get_param_info(func, paramIndex, paramOffset, paramSize));
}
