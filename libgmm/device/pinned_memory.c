// SPDX-License-Identifier: MIT
/* Allocates pinned host memory: registered where the driver allows it, else its own. */
#include <sys/mman.h>

#include "core/error.h"
#include "device/device.h"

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

void device_unmap_pinned(struct device *device, void *addr, size_t size, enum pinning pinning)
{
	if (pinning == PINNING_REGISTERED)
		device->memory->unpin(device, addr);
	if (pinning == PINNING_ALLOCATED)
		device->memory->free_pinned(device, addr);
	else
		host_unmap(addr, size, 0);
}
