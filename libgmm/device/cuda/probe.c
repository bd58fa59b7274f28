// SPDX-License-Identifier: MIT
/* Is there a GPU? A build without the toolkit asks too, so that it never falls back in silence. */
#include <dlfcn.h>
#include <unistd.h>

#include "core/error.h"
#include "device/cuda/cuda.h"

enum {
	NOT_INITIALIZED = 3,
	STUB_LIBRARY = 34,
	NO_DEVICE = 100,
};

int cuda_probe(void **driver)
{
	int (*describe)(int result, const char **text);
	int (*init)(unsigned int flags);
	const char *text = NULL;
	int result;

	/* The driver starts threads and cannot be unloaded, so this is never closed. */
	*driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
	if (!*driver)
		return fail(access("/dev/nvidiactl", F_OK) ? -ENOENT : -ENODEV,
			    "NVIDIA's driver library is missing (%s)", dlerror());

	init = dlsym(*driver, "cuInit");
	if (!init)
		return fail(-ENODEV, "libcuda.so.1 has no cuInit");
	result = init(0);
	switch (result) {
	case 0:
		return 0;
	case STUB_LIBRARY:
		return fail(access("/dev/nvidiactl", F_OK) ? -ENOENT : -ENODEV,
			    "libcuda.so.1 is the toolkit's stub, not a driver");
	case NO_DEVICE:
		return fail(-ENOENT, "the driver finds no GPU");
	case NOT_INITIALIZED:
		return fail(-ENODEV, "CUDA does not start in a process forked after it was in use");
	}

	describe = dlsym(*driver, "cuGetErrorString");
	if (describe)
		describe(result, &text);
	return fail(-ENODEV, "cuInit failed with error %d (%s)", result, text ? text : "unknown");
}
