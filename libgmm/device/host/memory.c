// SPDX-License-Identifier: MIT
#include <limits.h>
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "core/error.h"
#include "device/device.h"

#define MAX_NODES 1024

/* Only a preference, so a full node, or one that the cpuset forbids, costs only speed. */
static void prefer_node(void *addr, size_t size, int node)
{
	unsigned long mask[MAX_NODES / LONG_BIT] = {};

	if (node < 0 || node >= MAX_NODES)
		return;
	mask[node / LONG_BIT] = 1UL << node % LONG_BIT;
	syscall(SYS_mbind, addr, size, MPOL_PREFERRED, mask, MAX_NODES + 1UL, 0U);
}

int host_map(const struct device *device, const struct host_layout *layout, void **out)
{
	size_t size = layout->size, guard = layout->guard;
	char *raw, *start;

	raw = mmap(NULL, size + 2 * guard + layout->align, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS,
		   -1, 0);
	if (raw == MAP_FAILED)
		return no_memory();

	start = raw + (align_up((uintptr_t)raw + guard, layout->align) - (uintptr_t)raw);
	if (start - guard != raw)
		munmap(raw, start - guard - raw);
	munmap(start + size + guard, raw + guard + layout->align - start);

	if (mprotect(start, size, PROT_READ | PROT_WRITE) ||
	    (layout->dontfork && madvise(start, size, MADV_DONTFORK))) {
		host_unmap(start, size, guard);
		return no_memory();
	}
	/* Page faults dominate the cost of filling new memory, and this avoids 511 of 512. */
	madvise(start, size, MADV_HUGEPAGE);
	prefer_node(start, size, device->numa_node);
	*out = start;
	return 0;
}

void host_unmap(void *addr, size_t size, size_t guard)
{
	munmap((char *)addr - guard, size + 2 * guard);
}

static char *map_inaccessible(void *addr, size_t size, int flags)
{
	return mmap(addr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | flags, -1,
		    0);
}

static int host_reserve(struct device *device, void *hint, size_t size, void **out)
{
	char *raw = map_inaccessible(hint, size + device->granule, 0), *start;

	if (raw == MAP_FAILED)
		return no_memory();
	start = raw + -(uintptr_t)raw % device->granule;
	if (start != raw)
		munmap(raw, start - raw);
	munmap(start + size, raw + device->granule - start);
	madvise(start, size, MADV_HUGEPAGE);
	*out = start;
	return 0;
}

static void host_unreserve(struct device *device, void *addr, size_t size)
{
	munmap(addr, size);
}

/* The kernel allocates the pages when they are touched. */
static int host_create_physical(struct device *device, size_t size, uint32_t flags,
				uint64_t *handle)
{
	*handle = 0;
	return 0;
}

static void host_release_physical(struct device *device, uint64_t handle)
{
}

static int host_map_physical(struct device *device, void *addr, size_t size, uint64_t handle,
			     bool writable)
{
	return mprotect(addr, size, writable ? PROT_READ | PROT_WRITE : PROT_READ) ? no_memory() :
										     0;
}

/* Unlike MADV_DONTNEED, a new mapping also drops locked pages. */
static void host_unmap_physical(struct device *device, void *addr, size_t size)
{
	map_inaccessible(addr, size, MAP_FIXED);
	madvise(addr, size, MADV_HUGEPAGE);
}

const struct device_memory_ops host_memory_ops = {
	.reserve = host_reserve,
	.unreserve = host_unreserve,
	.create_physical = host_create_physical,
	.release_physical = host_release_physical,
	.map = host_map_physical,
	.unmap = host_unmap_physical,
};
