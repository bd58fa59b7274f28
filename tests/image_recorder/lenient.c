// SPDX-License-Identifier: GPL-2.0
/*
 * A libcuda.so.1 that takes any image, which the double cannot, and has variables. It holds one
 * module and one library, each with one kernel. With LENIENT_NEW_ABI, a lookup of a version
 * beyond the toolkit's gives another function.
 */
#include <cuda.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#undef cuGetProcAddress

#define MODULE ((void *)1)
#define LIBRARY ((void *)2)
#define LIBRARY_MODULE ((void *)3)
#define KERNEL ((void *)4)
#define FUNCTION_OF(module) ((void *)((uintptr_t)(module) << 4))

/* NOLINTBEGIN(bugprone-macro-parentheses): @call is a name being declared. */
#define CALL(call, effect, ...)      \
	CUresult call(__VA_ARGS__);  \
	CUresult call(__VA_ARGS__)   \
	{                            \
		effect;              \
		return CUDA_SUCCESS; \
	}
/* NOLINTEND(bugprone-macro-parentheses) */

#define OPTIONS \
	CUjit_option *a, void **b, unsigned int c, CUlibraryOption *d, void **e, unsigned int f

/* Called once, from the next cuLibraryGetKernel(). */
void (*lenient_hook)(void);

static CUkernel get_kernel(void)
{
	if (lenient_hook)
		lenient_hook();
	lenient_hook = NULL;
	return KERNEL;
}

/* clang-format off */
CALL(cuInit, , unsigned int flags)
CALL(cuDevicePrimaryCtxRetain, *out = NULL, CUcontext *out, CUdevice device)
CALL(cuCtxSetCurrent, , CUcontext context)
CALL(cuCtxGetId, *out = 1, CUcontext context, unsigned long long *out)
CALL(cuModuleLoad, *out = MODULE, CUmodule *out, const char *path)
CALL(cuModuleLoadData, *out = MODULE, CUmodule *out, const void *code)
CALL(cuModuleLoadFatBinary, *out = MODULE, CUmodule *out, const void *code)
CALL(cuModuleLoadDataEx, *out = MODULE, CUmodule *out, const void *code, unsigned int count,
     CUjit_option *options, void **values)
CALL(cuModuleUnload, , CUmodule module)
CALL(cuModuleGetFunction, *out = FUNCTION_OF(module), CUfunction *out, CUmodule module,
     const char *name)
CALL(cuModuleGetGlobal, , CUdeviceptr *out, size_t *size, CUmodule module, const char *name)
CALL(cuFuncGetModule, *out = (void *)((uintptr_t)function >> 4), CUmodule *out, CUfunction function)
CALL(cuFuncGetName, *out = "sample", const char **out, CUfunction function)
CALL(cuLibraryLoadData, *out = LIBRARY, CUlibrary *out, const void *code, OPTIONS)
CALL(cuLibraryLoadFromFile, *out = LIBRARY, CUlibrary *out, const char *path, OPTIONS)
CALL(cuLibraryUnload, , CUlibrary library)
CALL(cuLibraryGetKernel, *out = get_kernel(), CUkernel *out, CUlibrary library, const char *name)
CALL(cuLibraryGetModule, *out = LIBRARY_MODULE, CUmodule *out, CUlibrary library)
CALL(cuLibraryGetGlobal, , CUdeviceptr *out, size_t *size, CUlibrary library, const char *name)
CALL(cuLibraryGetManaged, , CUdeviceptr *out, size_t *size, CUlibrary library, const char *name)
/* clang-format on */

/* Like a driver before 12.5, it has no cuKernelGetLibrary(). */
CUresult cuKernelGetFunction(CUfunction *pFunc, CUkernel kernel)
{
	*pFunc = FUNCTION_OF(LIBRARY_MODULE);
	return kernel == KERNEL ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

static void *look_up(const char *name, int version)
{
	if (version > CUDA_VERSION && getenv("LENIENT_NEW_ABI"))
		return abort;
	return !strcmp(name, "cuModuleUnload") ? cuModuleUnload : NULL;
}

CALL(cuGetProcAddress_v2, *out = look_up(name, version), const char *name, void **out, int version,
     cuuint64_t flags, CUdriverProcAddressQueryResult *status)

/* Once it is opened with RTLD_LOCAL, only a lookup that is made from inside it finds this. */
int lenient_finds_itself(void);
int lenient_finds_itself(void)
{
	return dlsym(RTLD_DEFAULT, "lenient_finds_itself") == lenient_finds_itself;
}
