// SPDX-License-Identifier: MIT
/* The driver calls that the recorder intercepts. */
#include <errno.h>

#include "internal.h"

/* The arguments of a call that loads a module or a library. */
struct load {
	const void *code;
	const char *path;
	unsigned int jit_count;
	const CUjit_option *jit;
	unsigned int option_count;
	const CUlibraryOption *options;
	void **values;
	struct stat file;
};

static struct image image_of(const struct load *load)
{
	bool preserved = false;
	struct image image;

	for (unsigned int i = 0; i < load->option_count; i++) {
		if (load->options[i] == CU_LIBRARY_BINARY_IS_PRESERVED)
			preserved = load->values && load->values[i];
		else if (load->options[i] != CU_LIBRARY_HOST_UNIVERSAL_FUNCTION_AND_DATA_TABLE)
			return (struct image){};
	}
	image = load->path ? image_from_file(load->path, &load->file) :
			     image_from_memory(load->code, preserved);
	if (image_ignores_options(image, load->jit_count, load->jit))
		return image;
	image_free(image);
	return (struct image){};
}

static void stat_file(struct load *load)
{
	int saved = errno;

	if (load->path && stat(load->path, &load->file))
		load->file.st_mode = 0;
	errno = saved;
}

static void record_load(enum owner owner, const void *handle, const struct load *load)
{
	int saved = errno;

	table_put((struct record){ owner, handle, image_of(load),
				   owner == OWNER_MODULE ? context_id() : 0 });
	errno = saved;
}

static CUresult module_loaded(CUresult result, const CUmodule *module, const struct load *load)
{
	if (!result)
		record_load(OWNER_MODULE, *module, load);
	return result;
}

static CUresult library_loaded(CUresult result, const CUlibrary *library, const struct load *load)
{
	if (!result)
		record_load(OWNER_LIBRARY, *library, load);
	return result;
}

static CUresult on_module_file(typeof(cuModuleLoad) *next, CUmodule *module, const char *path)
{
	struct load load = { .path = path };

	stat_file(&load);
	return module_loaded(next(module, path), module, &load);
}

static CUresult on_module_data(typeof(cuModuleLoadData) *next, CUmodule *module, const void *code)
{
	return module_loaded(next(module, code), module, &(struct load){ code });
}

static CUresult on_module_data_ex(typeof(cuModuleLoadDataEx) *next, CUmodule *module,
				  const void *code, unsigned int count, CUjit_option *jit,
				  void **values)
{
	return module_loaded(next(module, code, count, jit, values), module,
			     &(struct load){ code, NULL, count, jit });
}

#define OPTION_PARAMETERS                                                                       \
	CUjit_option *jit, void **jit_values, unsigned int jit_count, CUlibraryOption *options, \
		void **values, unsigned int count
#define OPTIONS jit, jit_values, jit_count, options, values, count

static CUresult on_library_file(typeof(cuLibraryLoadFromFile) *next, CUlibrary *library,
				const char *path, OPTION_PARAMETERS)
{
	struct load load = { NULL, path, jit_count, jit, count, options, values };

	stat_file(&load);
	return library_loaded(next(library, path, OPTIONS), library, &load);
}

static CUresult on_library_data(typeof(cuLibraryLoadData) *next, CUlibrary *library,
				const void *code, OPTION_PARAMETERS)
{
	struct load load = { code, NULL, jit_count, jit, count, options, values };

	return library_loaded(next(library, code, OPTIONS), library, &load);
}

/*
 * Frees @removed after an unload, or restores it if the unload failed. A record is removed before
 * the call, since afterwards another thread may get the same handle.
 */
static CUresult unloaded(CUresult result, const struct record *removed)
{
	if (result && removed->handle)
		table_put(*removed);
	else
		image_free(removed->image);
	return result;
}

static CUresult on_module_unload(typeof(cuModuleUnload) *next, CUmodule module)
{
	const struct record removed = table_remove(OWNER_MODULE, module);

	return unloaded(next(module), &removed);
}

static CUresult on_library_unload(typeof(cuLibraryUnload) *next, CUlibrary library)
{
	const struct record removed = table_remove(OWNER_LIBRARY, library);

	return unloaded(next(library), &removed);
}

static CUresult on_module_global(typeof(cuModuleGetGlobal_v2) *next, CUdeviceptr *address,
				 size_t *size, CUmodule module, const char *name)
{
	CUresult result = next(address, size, module, name);

	if (!result && address)
		table_note_globals(OWNER_MODULE, module, context_id());
	return result;
}

static CUresult on_library_global(typeof(cuLibraryGetGlobal) *next, CUdeviceptr *address,
				  size_t *size, CUlibrary library, const char *name)
{
	CUresult result = next(address, size, library, name);

	if (!result && address)
		table_note_globals(OWNER_LIBRARY, library, 0);
	return result;
}

/* clang-format off */
#define CALLS(X) \
	X(ModuleLoad, 2000, on_module_file, (module, path), CUmodule *module, const char *path) \
	X(ModuleLoadData, 2000, on_module_data, (module, code), CUmodule *module, const void *code) \
	X(ModuleLoadFatBinary, 2000, on_module_data, (module, code), \
	  CUmodule *module, const void *code) \
	X(ModuleLoadDataEx, 2010, on_module_data_ex, (module, code, count, jit, values), \
	  CUmodule *module, const void *code, unsigned int count, CUjit_option *jit, \
	  void **values) \
	X(ModuleUnload, 2000, on_module_unload, (module), CUmodule module) \
	X(ModuleGetGlobal_v2, 3020, on_module_global, (address, size, module, name), \
	  CUdeviceptr *address, size_t *size, CUmodule module, const char *name) \
	X(LibraryLoadFromFile, 12000, on_library_file, (library, path, OPTIONS), \
	  CUlibrary *library, const char *path, OPTION_PARAMETERS) \
	X(LibraryLoadData, 12000, on_library_data, (library, code, OPTIONS), \
	  CUlibrary *library, const void *code, OPTION_PARAMETERS) \
	X(LibraryUnload, 12000, on_library_unload, (library), CUlibrary library) \
	X(LibraryGetGlobal, 12000, on_library_global, (address, size, library, name), \
	  CUdeviceptr *address, size_t *size, CUlibrary library, const char *name) \
	X(LibraryGetManaged, 12000, on_library_global, (address, size, library, name), \
	  CUdeviceptr *address, size_t *size, CUlibrary library, const char *name)
/* clang-format on */

INTERCEPT_TABLE(recorder_calls, CALLS);

const struct intercepted *const intercept_tables[] = { recorder_calls, NULL };

void intercept_lost(const char *name)
{
	table_disable();
}
