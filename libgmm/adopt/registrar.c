// SPDX-License-Identifier: MIT
#include "adopt/registrar.h"

static int pin(void *arg, void *addr, size_t size, bool readonly, void **cookie)
{
	struct device *device = arg;

	*cookie = addr;
	return device->memory->pin(device, addr, size, readonly);
}

static void unpin(void *arg, void *cookie)
{
	struct device *device = arg;

	device->memory->unpin(device, cookie);
}

/*
 * Staging a small buffer is cheaper than registering it, and small heap blocks that stay
 * registered would collide with the application's own use of CUDA.
 */
static const struct registrar_ops gpu_ops = { .reg = pin, .dereg = unpin, .min_bytes = 64 * KIB };

struct registrar registrar_for_device(struct device *device)
{
	return (struct registrar){ device->is_gpu ? &gpu_ops : NULL, device };
}
