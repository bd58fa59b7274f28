// SPDX-License-Identifier: MIT
/* Finds a kernel's image. The driver knows a kernel's owner, however its handle was obtained. */
#include <errno.h>

#include "internal.h"
#include "image_recorder.h"

/* Older toolkits do not declare it. */
CUresult cuKernelGetLibrary(CUlibrary *pLib, CUkernel kernel);

/* The entry points are looked up in advance, so that a search does not need the loader's lock. */
struct module_search {
	typeof(cuLibraryGetKernel) *get_kernel;
	typeof(cuLibraryGetModule) *get_module;
	CUmodule module;
	const char *name;
};

/* Returns the current context's id, which unlike its handle is never reused, or 0 if none. */
unsigned long long context_id(void)
{
	unsigned long long id;

	return DRIVER(cuCtxGetId, NULL, &id) ? 0 : id + 1;
}

/* cuLibraryGetModule() loads the library onto the GPU, so rule most out by the kernel's name. */
static bool owns(CUlibrary library, void *data)
{
	const struct module_search *wanted = data;
	CUmodule module;
	CUkernel kernel;

	return !wanted->get_kernel(&kernel, library, wanted->name) &&
	       !wanted->get_module(&module, library) && module == wanted->module;
}

static bool find_function(CUfunction function, struct record *out)
{
	struct module_search wanted = { ENTRY(cuLibraryGetKernel), ENTRY(cuLibraryGetModule) };
	unsigned long long context = context_id();

	if (!context || DRIVER(cuFuncGetModule, &wanted.module, function))
		return false;
	if (table_get(OWNER_MODULE, wanted.module, out) && out->context == context)
		return true;
	return wanted.get_kernel && wanted.get_module &&
	       !DRIVER(cuFuncGetName, &wanted.name, function) &&
	       table_find_library(wanted.module, context, owns, &wanted, out);
}

static bool find_kernel(CUkernel kernel, struct record *out)
{
	CUfunction function;
	CUlibrary library;

	if (!DRIVER(cuKernelGetLibrary, &library, kernel))
		return table_get(OWNER_LIBRARY, library, out);
	return !ENTRY(cuKernelGetLibrary) && !DRIVER(cuKernelGetFunction, &function, kernel) &&
	       find_function(function, out);
}

static bool find(CUfunction function, CUkernel kernel, struct record *out)
{
	bool found;

	if (function)
		found = find_kernel((CUkernel)function, out) || find_function(function, out);
	else
		found = kernel && find_kernel(kernel, out);
	return found && out->image.bytes;
}

EXPORT int gmm_recorder_find_v1(CUfunction function, CUkernel kernel, const void **image,
				size_t *size)
{
	struct record record;

	if (!find(function, kernel, &record))
		return -ENOENT;
	*image = record.image.bytes;
	*size = record.image.size;
	return 0;
}

EXPORT int gmm_recorder_globals_v1(CUfunction function, CUkernel kernel)
{
	struct record record;
	CUmodule module;

	if (!find(function, kernel, &record))
		return -ENOENT;
	if (record.globals || record.owner == OWNER_MODULE)
		return record.globals;
	return !DRIVER(cuLibraryGetModule, &module, (CUlibrary)record.handle) &&
	       table_get(OWNER_LIBRARY_MODULE, module, &record) && record.context == context_id();
}
