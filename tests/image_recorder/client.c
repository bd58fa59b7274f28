// SPDX-License-Identifier: GPL-2.0
/*
 * usage: client SCENARIO ROUTE FILE
 *
 * Loads FILE, which holds the kernel "sample", with entry points that are found by ROUTE, and
 * checks what the recorder says of it. An image ends at a guard page, and is unmapped once loaded.
 */
#include <cuda.h>
#include <dlfcn.h>
#include <errno.h>
#include <fatbinary_section.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "image_recorder.h"

#define CHECK(condition) check(condition, #condition, __LINE__)
#define MUST(call) check(!(call), #call, __LINE__)

#define ROUTED(call) ((typeof(call) *)routed(#call, call))
#define NO_OPTIONS NULL, NULL, 0, NULL, NULL, 0

static typeof(gmm_recorder_find_v1) *find;
static typeof(gmm_recorder_globals_v1) *globals;
static const char *route, *path;
static CUcontext context;
static void *driver;
static char *bytes;
static size_t size;

static void check(bool holds, const char *what, int line)
{
	if (holds)
		return;
	fprintf(stderr, "client.c:%d: %s\n", line, what);
	_exit(1);
}

static void *routed(const char *name, void *linked)
{
	CUresult (*old_lookup)(const char *, void **, int, cuuint64_t);
	typeof(cuGetProcAddress_v2) *lookup = cuGetProcAddress_v2;
	void *found = NULL;

	if (!strcmp(route, "linked"))
		return linked;
	if (!strcmp(route, "dlsym"))
		return dlsym(driver, name);
	if (!strcmp(route, "default"))
		return dlsym(RTLD_DEFAULT, name);
	if (!strcmp(route, "next"))
		return dlsym(RTLD_NEXT, name);

	if (strcmp(route, "linked_lookup") != 0)
		lookup = dlsym(driver, "cuGetProcAddress_v2");
	old_lookup = dlsym(driver, "cuGetProcAddress");
	if (!strcmp(route, "lookup_of_lookup"))
		MUST(lookup("cuGetProcAddress", (void **)&lookup, 12000, 0, NULL));
	if (!strcmp(route, "lookup_of_old_lookup"))
		MUST(lookup("cuGetProcAddress", (void **)&old_lookup, 11030, 0, NULL));
	MUST(strstr(route, "old") ? old_lookup(name, &found, 12000, 0) :
				    lookup(name, &found, 12000, 0, NULL));
	return found;
}

static void read_file(void)
{
	int fd = open(path, O_RDONLY);
	struct stat file;

	MUST(fstat(fd, &file));
	bytes = calloc(1, file.st_size + 1);
	CHECK(bytes && read(fd, bytes, file.st_size) == file.st_size);
	size = file.st_size + !!strstr(path, ".ptx");
	close(fd);
}

static size_t span(void)
{
	return roundup(size, (size_t)getpagesize());
}

static char *image_new(void)
{
	char *pages = mmap(NULL, span() + 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	MUST(mprotect(pages, span(), PROT_READ | PROT_WRITE));
	return memcpy(pages + span() - size, bytes, size);
}

static void image_free(char *image)
{
	MUST(munmap(image + size - span(), span() + 1));
}

/* The recorded bytes, which must be the file's, or NULL if there are none. */
static const void *recorded(CUfunction function, CUkernel kernel)
{
	const void *image = NULL;
	size_t length = 0;
	int err = find(function, kernel, &image, &length);

	CHECK(err == -ENOENT || (!err && length == size && !memcmp(image, bytes, size)));
	return err ? NULL : image;
}

static CUfunction function_of(CUmodule module)
{
	CUfunction function;

	MUST(cuModuleGetFunction(&function, module, "sample"));
	return function;
}

static CUkernel kernel_of(CUlibrary library)
{
	CUkernel kernel;

	MUST(cuLibraryGetKernel(&kernel, library, "sample"));
	return kernel;
}

static CUmodule module_of(CUlibrary library)
{
	CUmodule module;

	MUST(cuLibraryGetModule(&module, library));
	return module;
}

static void check_module(CUmodule module)
{
	CHECK(recorded(function_of(module), NULL));
	MUST(ROUTED(cuModuleUnload)(module));
}

static void check_library(CUlibrary library)
{
	const void *image = recorded(NULL, kernel_of(library));

	CHECK(image && recorded((CUfunction)kernel_of(library), NULL) == image);
	CHECK(recorded(function_of(module_of(library)), NULL) == image);
	CHECK(recorded(function_of(module_of(library)), kernel_of(library)) == image);
	MUST(ROUTED(cuLibraryUnload)(library));
}

static void scenario_loads(void)
{
	CUlibrary library;
	CUmodule module;
	char *image;

	MUST(ROUTED(cuModuleLoad)(&module, path));
	check_module(module);
	MUST(ROUTED(cuLibraryLoadFromFile)(&library, path, NO_OPTIONS));
	check_library(library);

	MUST(ROUTED(cuModuleLoadData)(&module, image = image_new()));
	image_free(image);
	check_module(module);
	MUST(ROUTED(cuModuleLoadDataEx)(&module, image = image_new(), 0, NULL, NULL));
	image_free(image);
	check_module(module);
	MUST(ROUTED(cuModuleLoadFatBinary)(&module, image = image_new()));
	image_free(image);
	check_module(module);
	MUST(ROUTED(cuLibraryLoadData)(&library, image = image_new(), NO_OPTIONS));
	image_free(image);
	check_library(library);
}

/* As the runtime loads: a wrapper, whose fatbin is promised to stay. */
static void scenario_wrapper(void)
{
	__fatBinC_Wrapper_t wrapper = { FATBINC_MAGIC, FATBINC_VERSION, (void *)image_new() };
	CUlibraryOption option = CU_LIBRARY_BINARY_IS_PRESERVED;
	CUlibrary libraries[2];

	for (uintptr_t preserved = 0; preserved < 2; preserved++) {
		MUST(ROUTED(cuLibraryLoadData)(&libraries[preserved], &wrapper, NULL, NULL, 0,
					       &option, &(void *){ (void *)preserved }, 1));
		CHECK((recorded(NULL, kernel_of(libraries[preserved])) == wrapper.data) ==
		      preserved);
	}
	/* Both have a kernel of this name, and each must lead to its own bytes. */
	check_library(libraries[0]);
	check_library(libraries[1]);

	wrapper.version = FATBINC_LINK_VERSION;
	MUST(ROUTED(cuLibraryLoadData)(libraries, &wrapper, NO_OPTIONS));
	CHECK(!recorded(NULL, kernel_of(libraries[0])));
}

static bool known_with(CUjit_option option)
{
	CUlibrary library;
	CUmodule module;
	void *value = NULL;
	bool known;

	MUST(ROUTED(cuModuleLoadDataEx)(&module, bytes, 1, &option, &value));
	MUST(ROUTED(cuLibraryLoadFromFile)(&library, path, &option, &value, 1, NULL, NULL, 0));
	known = recorded(function_of(module), NULL);
	CHECK(known == !!recorded(NULL, kernel_of(library)));
	return known;
}

static void scenario_options(void)
{
	CUmodule module;

	CHECK(known_with(CU_JIT_ERROR_LOG_BUFFER));
	CHECK(known_with(CU_JIT_MAX_REGISTERS) == !!strstr(path, ".cubin"));
	CHECK(!known_with(CU_JIT_GLOBAL_SYMBOL_COUNT));
	MUST(ROUTED(cuModuleLoadData)(&module, "a format of the future"));
	CHECK(!recorded(function_of(module), NULL) && !recorded(NULL, NULL));
}

static void scenario_globals(void)
{
	CUdeviceptr address;
	CUlibrary library;
	CUmodule module;

	MUST(cuModuleLoadData(&module, bytes));
	CHECK(globals(function_of(module), NULL) == 0);
	MUST(cuModuleGetGlobal(&address, NULL, module, "table"));
	CHECK(globals(function_of(module), NULL) == 1);

	for (int way = 0; way < 3; way++) {
		MUST(cuLibraryLoadData(&library, bytes, NO_OPTIONS));
		CHECK(globals(NULL, kernel_of(library)) == 0);
		if (way == 0)
			MUST(ROUTED(cuLibraryGetGlobal)(&address, NULL, library, "table"));
		else if (way == 1)
			MUST(ROUTED(cuLibraryGetManaged)(&address, NULL, library, "table"));
		else
			MUST(cuModuleGetGlobal(&address, NULL, module_of(library), "table"));
		CHECK(globals(NULL, kernel_of(library)) == 1);
		MUST(cuLibraryUnload(library));
	}
}

/* The lenient driver's handles still lead to their owner after an unload. */
static void scenario_unloads(void)
{
	CUlibrary library;
	CUmodule module;

	MUST(cuModuleLoadData(&module, bytes));
	MUST(cuLibraryLoadData(&library, bytes, NO_OPTIONS));
	check_library(library);
	check_module(module);
	CHECK(!recorded(function_of(module), NULL) && !recorded(NULL, kernel_of(library)));
}

static void scenario_new_version(void)
{
	CUmodule module;
	void *unload;

	MUST(cuModuleLoadData(&module, bytes));
	MUST(cuGetProcAddress_v2("cuModuleUnload", &unload, CUDA_VERSION + 10, 0, NULL));
	if (getenv("LENIENT_NEW_ABI")) {
		CHECK(unload == abort);
	} else {
		CHECK(recorded(function_of(module), NULL));
		MUST(((typeof(cuModuleUnload) *)unload)(module));
	}
	CHECK(!recorded(function_of(module), NULL));
}

static void scenario_failures(void)
{
	void (*fail)(const char *, unsigned int, int) = dlsym(driver, "cuda_double_fail");
	CUmodule module;

	CHECK(ROUTED(cuModuleLoadData)(&module, NULL) == CUDA_ERROR_INVALID_VALUE);
	CHECK(ROUTED(cuModuleLoadData)(NULL, bytes) == CUDA_ERROR_INVALID_VALUE);
	CHECK(ROUTED(cuModuleLoad)(&module, NULL) == CUDA_ERROR_INVALID_VALUE);
	CHECK(ROUTED(cuModuleLoad)(&module, "") == CUDA_ERROR_FILE_NOT_FOUND);
	CHECK(cuGetProcAddress_v2(NULL, NULL, 12000, 0, NULL) == CUDA_ERROR_INVALID_VALUE);

	MUST(ROUTED(cuModuleLoadData)(&module, bytes));
	fail("cuModuleUnload", 0, CUDA_ERROR_UNKNOWN);
	CHECK(ROUTED(cuModuleUnload)(module) == CUDA_ERROR_UNKNOWN);
	check_module(module);
}

/* A module dies with its context, and its handle comes back for one that nobody saw loaded. */
static void scenario_reset(void)
{
	CUresult (*reset)(CUdevice) = dlsym(driver, "cuDevicePrimaryCtxReset_v2");
	CUlibraryOption option = CU_LIBRARY_BINARY_IS_PRESERVED;
	CUmodule modules[4];
	CUlibrary library;
	bool reused = false;

	MUST(cuLibraryLoadData(&library, bytes, NULL, NULL, 0, &option, &(void *){ (void *)1 }, 1));
	for (size_t i = 0; i < 4; i++)
		MUST(cuModuleLoadData(&modules[i], bytes));
	MUST(reset(0));
	MUST(cuDevicePrimaryCtxRetain(&context, 0));
	for (size_t i = 0; i < 4; i++)
		reused |= module_of(library) == modules[i];
	CHECK(reused && recorded(function_of(module_of(library)), NULL) == bytes);
}

static void *load_often(void *unused)
{
	MUST(cuCtxSetCurrent(context));
	for (int i = 0; i < 100; i++)
		scenario_loads();
	return NULL;
}

/* Whatever the driver makes of a child's call, it must come back. */
static void unload_in_child(void)
{
	pid_t child = fork();
	int status;

	if (!child) {
		alarm(20);
		cuLibraryUnload(NULL);
		_exit(0);
	}
	CHECK(waitpid(child, &status, 0) == child && !status);
}

static void scenario_threads(void)
{
	pthread_t threads[4];

	for (size_t i = 0; i < 4; i++)
		MUST(pthread_create(&threads[i], NULL, load_often, NULL));
	for (int i = 0; i < 40; i++)
		unload_in_child();
	for (size_t i = 0; i < 4; i++)
		MUST(pthread_join(threads[i], NULL));
}

static void scenario_fork_in_search(void)
{
	void (**hook)(void) = dlsym(driver, "lenient_hook");
	CUlibrary library;

	MUST(cuLibraryLoadData(&library, bytes, NO_OPTIONS));
	*hook = unload_in_child;
	CHECK(recorded(function_of(module_of(library)), NULL) && !*hook);
}

static const struct {
	const char *name;
	void (*run)(void);
} scenarios[] = {
	{ "loads", scenario_loads },	   { "wrapper", scenario_wrapper },
	{ "options", scenario_options },   { "globals", scenario_globals },
	{ "unloads", scenario_unloads },   { "new_version", scenario_new_version },
	{ "failures", scenario_failures }, { "reset", scenario_reset },
	{ "threads", scenario_threads },   { "fork_in_search", scenario_fork_in_search },
};

int main(int argc, char **argv)
{
	CHECK(argc == 4);
	route = argv[2];
	path = argv[3];
	read_file();
	driver = dlopen("libcuda.so.1", RTLD_NOW);
	globals = dlsym(RTLD_DEFAULT, "gmm_recorder_globals_v1");
	/* This finds nothing if the recorder passes itself off as the caller. */
	find = dlsym(RTLD_NEXT, "gmm_recorder_find_v1");
	CHECK(driver && find && globals);
	MUST(cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context));

	for (size_t i = 0; i < sizeof(scenarios) / sizeof(*scenarios); i++) {
		if (!strcmp(scenarios[i].name, argv[1])) {
			scenarios[i].run();
			return 0;
		}
	}
	return 2;
}
