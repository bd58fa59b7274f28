// SPDX-License-Identifier: GPL-2.0
/* A libcuda.so.1 that passes calls on to the library DOUBLE, but has the fault named in FAULT. */
#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REAL(name) ((typeof(name) *)dlsym(dlopen(DOUBLE, RTLD_NOW), #name))

static int has_fault(const char *name)
{
	return !strcmp(getenv("FAULT"), name);
}

int cuInit(unsigned int flags)
{
	if (has_fault("crash"))
		raise(SIGKILL);
	if (has_fault("chatter") && write(STDOUT_FILENO, "hello\n", 6) < 0)
		abort();
	while (has_fault("hang"))
		pause();
	return REAL(cuInit)(flags);
}

int cuDriverGetVersion(int *version)
{
	return REAL(cuDriverGetVersion)(version);
}

int cuDeviceGetCount(int *count)
{
	return REAL(cuDeviceGetCount)(count);
}

static int cuDeviceGet(int *device, int ordinal)
{
	return ordinal == 1 ? 999 : REAL(cuDeviceGet)(device, ordinal);
}

static int no_binary_for_gpu(void)
{
	return 209;
}

int cuGetProcAddress_v2(const char *name, void **entry, int version, unsigned long long flags,
			int *status)
{
	int result = REAL(cuGetProcAddress_v2)(name, entry, version, flags, status);

	if (has_fault("second") && !strcmp(name, "cuDeviceGet"))
		*entry = cuDeviceGet;
	if (has_fault("image") && !strcmp(name, "cuModuleLoadData"))
		*entry = no_binary_for_gpu;
	return result;
}
