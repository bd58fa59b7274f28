// SPDX-License-Identifier: MIT
/*
 * The driver calls that the recorder intercepts. Each has a handler, which receives the function to
 * forward the call to; an exported symbol, for code that links the driver; and a few thunks, which
 * dlsym() and cuGetProcAddress() return. A thunk is permanently bound to one function. One name can
 * need several, as when another library interposes on the driver and looks up the same names.
 */
#include <errno.h>
#include <stdatomic.h>
#include <string.h>

#include "internal.h"

/* Both forms are exported, each under its own symbol. */
#undef cuGetProcAddress
CUresult cuGetProcAddress(const char *symbol, void **pfn, int cudaVersion, cuuint64_t flags);

#define THUNKS 4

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

/* Returns the symbol that cuGetProcAddress() finds for @name at @version. */
static const char *symbol_of(const char *name, int version)
{
	if (!strcmp(name, "cuGetProcAddress") && version >= 12000)
		return "cuGetProcAddress_v2";
	if (!strcmp(name, "cuModuleGetGlobal") && version >= 3020)
		return "cuModuleGetGlobal_v2";
	return name;
}

/*
 * Replaces the result of a lookup with a thunk, if the call is intercepted. At a version newer than
 * the toolkit's the function may have other parameters, and then cannot be intercepted.
 */
static CUresult looked_up(CUresult result, const char *name, void **out, int version)
{
	typeof(cuGetProcAddress_v2) *lookup;
	void *known = NULL;

	if (result || !*out || !intercept_export(symbol_of(name, version)))
		return result;
	if (version > CUDA_VERSION) {
		lookup = driver_symbol("cuGetProcAddress_v2");
		if (!lookup || lookup(name, &known, CUDA_VERSION, 0, NULL) || known != *out) {
			table_disable();
			return result;
		}
	}
	*out = intercept_wrap(symbol_of(name, version), *out);
	return result;
}

static CUresult on_old_lookup(typeof(cuGetProcAddress) *next, const char *name, void **out,
			      int version, cuuint64_t flags)
{
	return looked_up(next(name, out, version, flags), name, out, version);
}

static CUresult on_lookup(typeof(cuGetProcAddress_v2) *next, const char *name, void **out,
			  int version, cuuint64_t flags, CUdriverProcAddressQueryResult *status)
{
	return looked_up(next(name, out, version, flags, status), name, out, version);
}

/* clang-format off */
#define CALLS(X) \
	X(cuModuleLoad, on_module_file, (module, path), CUmodule *module, const char *path) \
	X(cuModuleLoadData, on_module_data, (module, code), CUmodule *module, const void *code) \
	X(cuModuleLoadFatBinary, on_module_data, (module, code), \
	  CUmodule *module, const void *code) \
	X(cuModuleLoadDataEx, on_module_data_ex, (module, code, count, jit, values), \
	  CUmodule *module, const void *code, unsigned int count, CUjit_option *jit, \
	  void **values) \
	X(cuModuleUnload, on_module_unload, (module), CUmodule module) \
	X(cuModuleGetGlobal_v2, on_module_global, (address, size, module, name), \
	  CUdeviceptr *address, size_t *size, CUmodule module, const char *name) \
	X(cuLibraryLoadFromFile, on_library_file, (library, path, OPTIONS), \
	  CUlibrary *library, const char *path, OPTION_PARAMETERS) \
	X(cuLibraryLoadData, on_library_data, (library, code, OPTIONS), \
	  CUlibrary *library, const void *code, OPTION_PARAMETERS) \
	X(cuLibraryUnload, on_library_unload, (library), CUlibrary library) \
	X(cuLibraryGetGlobal, on_library_global, (address, size, library, name), \
	  CUdeviceptr *address, size_t *size, CUlibrary library, const char *name) \
	X(cuLibraryGetManaged, on_library_global, (address, size, library, name), \
	  CUdeviceptr *address, size_t *size, CUlibrary library, const char *name) \
	X(cuGetProcAddress, on_old_lookup, (name, out, version, flags), \
	  const char *name, void **out, int version, cuuint64_t flags) \
	X(cuGetProcAddress_v2, on_lookup, (name, out, version, flags, status), \
	  const char *name, void **out, int version, cuuint64_t flags, \
	  CUdriverProcAddressQueryResult *status)

#define LIST(...) __VA_ARGS__

#define THUNK(call, n, handler, arguments, ...) \
	static CUresult call##_thunk##n(__VA_ARGS__) \
	{ \
		return handler(call##_targets[n], LIST arguments); \
	}

#define DEFINE(call, handler, arguments, ...) \
	static void *_Atomic call##_targets[THUNKS]; \
	THUNK(call, 0, handler, arguments, __VA_ARGS__) \
	THUNK(call, 1, handler, arguments, __VA_ARGS__) \
	THUNK(call, 2, handler, arguments, __VA_ARGS__) \
	THUNK(call, 3, handler, arguments, __VA_ARGS__) \
	EXPORT CUresult call(__VA_ARGS__) \
	{ \
		static void *_Atomic next; \
 \
		if (!next) \
			next = next_symbol(#call); \
		return next ? handler(next, LIST arguments) : CUDA_ERROR_NOT_INITIALIZED; \
	}

#define ROW(call, ...) \
	{ #call, call, call##_targets, \
	  { call##_thunk0, call##_thunk1, call##_thunk2, call##_thunk3 } },

CALLS(DEFINE)

static const struct call {
	const char *symbol;
	void *export;
	void *_Atomic *targets;
	void *thunks[THUNKS];
} calls[] = { CALLS(ROW) {} };
/* clang-format on */

static const struct call *call_of(const char *symbol)
{
	const struct call *call = calls;

	while (call->symbol && strcmp(call->symbol, symbol) != 0)
		call++;
	return call;
}

/* Returns the recorder's own definition of @symbol, or NULL if it is not intercepted. */
void *intercept_export(const char *symbol)
{
	return call_of(symbol)->export;
}

/* Returns the replacement for @function, which a lookup of the intercepted @symbol has found. */
void *intercept_wrap(const char *symbol, void *function)
{
	const struct call *call = call_of(symbol);

	if (function == call->export)
		return function;
	for (size_t i = 0; i < THUNKS; i++) {
		void *target = NULL;

		if (function == call->thunks[i] ||
		    atomic_compare_exchange_strong(&call->targets[i], &target, function) ||
		    target == function)
			return call->thunks[i];
	}
	table_disable();
	return function;
}
