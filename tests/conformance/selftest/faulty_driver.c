// SPDX-License-Identifier: GPL-2.0
/*
 * A libcuda.so.1 that passes lookups on to the library DOUBLE, and does not look like the double.
 * FAULT="hang|abort|fail|lack NAME" replaces one entry point.
 */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *fault;

static int misbehave(void)
{
	while (!strncmp(fault, "hang", 4))
		pause();
	if (!strncmp(fault, "abort", 5))
		abort();
	return 999;
}

int cuGetProcAddress_v2(const char *name, void **entry, int version, unsigned long long flags,
			int *status)
{
	typeof(cuGetProcAddress_v2) *get = dlsym(dlopen(DOUBLE, RTLD_NOW), "cuGetProcAddress_v2");
	int result = get(name, entry, version, flags, status);

	fault = getenv("FAULT");
	if (fault && !strcmp(strchr(fault, ' ') + 1, name))
		*entry = strncmp(fault, "lack", 4) ? misbehave : NULL;
	return result;
}
