/* SPDX-License-Identifier: MIT */
/* A backend's memory: device allocations, virtual memory management and pinned host memory. */
#ifndef DEVICE_MEMORY_H
#define DEVICE_MEMORY_H

#include "core/util.h"

struct device;

enum memory_kind {
	MEMORY_PAGEABLE, /* only the CPU may touch it */
	MEMORY_PINNED, /* host memory inside one registration */
	MEMORY_DEVICE,
};

/* What the driver knows of an address. */
struct location {
	enum memory_kind kind; /* on whichever GPU; pageable if it knows nothing */
	uint64_t start, end; /* of its allocation or mapping on a GPU */
};

struct device_memory_ops {
	int (*alloc)(struct device *device, size_t size, void **out);
	void (*free)(struct device *device, void *addr);
	/* Reserves addresses without memory. The driver may ignore @hint. */
	int (*reserve)(struct device *device, void *hint, size_t size, void **out);
	void (*unreserve)(struct device *device, void *addr, size_t size);
	/* Allocates memory without addresses. It is freed once it is both released and unmapped. */
	int (*create_physical)(struct device *device, size_t size, uint64_t *handle);
	void (*release_physical)(struct device *device, uint64_t handle);
	/* Maps all of a physical allocation into a reservation, for reading and writing. */
	int (*map)(struct device *device, void *addr, size_t size, uint64_t handle);
	/* Undoes exactly one map(). */
	void (*unmap)(struct device *device, void *addr, size_t size);
	/*
	 * A number that changes if any of these bytes of the device's memory is freed.
	 * -ENOENT if they start in no GPU's memory, -EXDEV if in another's, -EFAULT if
	 * they run off the end.
	 */
	int (*identify)(struct device *device, const void *addr, size_t size, uint64_t *identity);
	int (*locate)(struct device *device, uint64_t addr, struct location *location);
	/* -EEXIST if some of it is pinned already. */
	int (*pin)(struct device *device, void *addr, size_t size, bool readonly);
	void (*unpin)(struct device *device, void *addr);
	/* Pinned memory of the driver's own. */
	int (*alloc_pinned)(struct device *device, size_t size, void **out);
	void (*free_pinned)(struct device *device, void *addr);
};

/* Anonymous memory. */
struct host_layout {
	size_t size, align; /* multiples of a page, the second a power of two */
	size_t guard; /* inaccessible bytes on either side */
	bool dontfork;
};

/* In huge pages where possible, and near @device. */
int host_map(const struct device *device, const struct host_layout *layout, void **out);
void host_unmap(void *addr, size_t size, size_t guard);

enum pinning {
	PINNING_NONE,
	PINNING_REGISTERED, /* from host_map() */
	PINNING_ALLOCATED, /* by a driver that refuses to register: it has only the layout's size */
};

/* Pinned memory for a GPU. */
int device_map_pinned(struct device *device, struct host_layout layout, void **out,
		      enum pinning *pinning);

#endif /* DEVICE_MEMORY_H */
