// SPDX-License-Identifier: MIT
/* Replaces the CUDA backend in a build without the toolkit. */
#include "core/error.h"
#include "device/device.h"

int cuda_open(void *driver, int ordinal, struct workers *workers, struct device **out)
{
	return fail(-ENODEV, "this libgmm was built without the CUDA toolkit; "
			     "build it with nvcc on the PATH");
}
