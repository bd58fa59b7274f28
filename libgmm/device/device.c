// SPDX-License-Identifier: MIT
/* Selects the backend, and implements what all backends share. */
#include <ctype.h>
#include <limits.h>
#include <string.h>
#include <sys/mman.h>

#include "core/error.h"
#include "device/device.h"

static int parse_cuda(const char *name, int *ordinal)
{
	const size_t prefix = strlen("cuda:");
	char *end;

	*ordinal = 0;
	if (!strcmp(name, "cuda"))
		return 0;
	if (!strncmp(name, "cuda:", prefix) && isdigit((unsigned char)name[prefix])) {
		unsigned long number = strtoul(name + prefix, &end, 10);

		*ordinal = number;
		if (!*end && number <= INT_MAX)
			return 0;
	}
	return fail(-EINVAL, "unknown device \"%s\"; choose host, cuda or cuda:N", name);
}

int device_open(const char *name, struct workers *workers, struct device **out)
{
	int ordinal = 0, ret;
	void *driver;
	bool named;

	if (!name)
		name = getenv("GMM_DEVICE");
	named = name && *name;
	if (named) {
		if (!strcmp(name, "host"))
			return host_open(workers, out);
		ret = parse_cuda(name, &ordinal);
		if (ret)
			return ret;
	}

	ret = cuda_probe(&driver, &(uint32_t){ 0 });
	if (ret == -ENOENT && !named)
		return host_open(workers, out);
	if (!ret)
		ret = cuda_open(driver, ordinal, workers, out);
	if (!ret)
		return 0;

	error_prefix("cannot use %s", named ? name : "the GPU");
	if (!named)
		error_append("; to do without it, set GMM_DEVICE=host");
	return ret == -ENOMEM ? ret : -ENODEV;
}

/*
 * A new mapping can overlap a registration of unmapped memory that is not yet released. A larger
 * alignment needs a larger hole, so the retry gets another address.
 */
static int map_and_register(struct device *device, struct host_layout layout, void **out)
{
	for (;; layout.align *= 4) {
		void *addr;
		int ret = host_map(device, &layout, &addr);

		if (ret)
			return ret;
		ret = device->memory->pin(device, addr, layout.size, false);
		if (!ret) {
			*out = addr;
			return 0;
		}
		host_unmap(addr, layout.size, layout.guard);
		if (ret != -EEXIST)
			return ret;
	}
}

/* Some drivers register nothing, for example under confidential computing. */
int device_map_pinned(struct device *device, struct host_layout layout, void **out,
		      enum pinning *pinning)
{
	int ret = map_and_register(device, layout, out);

	if (!ret) {
		*pinning = PINNING_REGISTERED;
		return 0;
	}
	ret = device->memory->alloc_pinned(device, layout.size, out);
	if (ret)
		return ret;
	if (layout.dontfork)
		madvise(*out, layout.size, MADV_DONTFORK);
	*pinning = PINNING_ALLOCATED;
	return 0;
}
