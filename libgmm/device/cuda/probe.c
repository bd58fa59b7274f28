// SPDX-License-Identifier: MIT
/* Detects a GPU. A build without the toolkit does too, so that it never falls back silently. */
#include <dlfcn.h>
#include <unistd.h>

#include <libgmm/machine.h>

#include "core/error.h"
#include "core/opts.h"
#include "device/device.h"

enum {
	NOT_INITIALIZED = 3,
	STUB_LIBRARY = 34,
	NO_DEVICE = 100,
};

int cuda_probe(void **driver, uint32_t *error)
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
	*error = result;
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

/*
 * Returns the number that @call reports, or 0 on failure. The calls used here have only ever had
 * one ABI, so their unversioned symbols are safe.
 */
static uint32_t query_number(void *driver, const char *call)
{
	int (*get)(int *number) = dlsym(driver, call);
	int number;

	return get && !get(&number) && number > 0 ? number : 0;
}

int gmm_driver_query(struct gmm_driver_info *theirs)
{
	struct gmm_driver_info info = {};
	void *driver;
	int ret = cuda_probe(&driver, &info.error), written;

	if (driver && info.error != STUB_LIBRARY)
		info.version = query_number(driver, "cuDriverGetVersion");
	if (!ret)
		info.gpus = query_number(driver, "cuDeviceGetCount");
	if (!ret && !info.gpus)
		ret = fail(-ENODEV, "the driver initialises, but reports no GPU");
	written = info_write(theirs, &info);
	return written ? written : ret;
}
