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

/* What the driver reports for an address. */
struct location {
	enum memory_kind kind; /* on any GPU; pageable if the driver does not know it */
	uint64_t start, end; /* of its allocation or mapping on a GPU */
};

enum physical_flags {
	PHYSICAL_EXPORTABLE = 1 << 0, /* as a file descriptor */
	PHYSICAL_RDMA = 1 << 1,
};

/* The host backend has only those from reserve() to unmap(). */
struct device_memory_ops {
	int (*alloc)(struct device *device, size_t size, void **out);
	void (*free)(struct device *device, void *addr);
	/* Reserves addresses without memory. The driver may ignore @hint. */
	int (*reserve)(struct device *device, void *hint, size_t size, void **out);
	void (*unreserve)(struct device *device, void *addr, size_t size);
	/* Allocates memory without addresses. It is freed once it is both released and unmapped. */
	int (*create_physical)(struct device *device, size_t size, uint32_t flags,
			       uint64_t *handle);
	void (*release_physical)(struct device *device, uint64_t handle);
	/* Maps all of a physical allocation into a reservation. */
	int (*map)(struct device *device, void *addr, size_t size, uint64_t handle, bool writable);
	/* Undoes exactly one map(). */
	void (*unmap)(struct device *device, void *addr, size_t size);
	/* Makes one idle mapping read-only. */
	int (*protect)(struct device *device, void *addr, size_t size);
	/* The descriptor keeps the memory alive too. */
	int (*export_physical)(struct device *device, uint64_t handle, int *fd);
	int (*import_physical)(struct device *device, int fd, uint64_t *handle);
	/*
	 * Sets *@identity to a number that changes if any of these device bytes is freed. Returns
	 * -ENOENT if they start in no GPU's memory, -EXDEV if in another GPU's, and -EFAULT if they
	 * extend past the end of the allocation.
	 */
	int (*identify)(struct device *device, const void *addr, size_t size, uint64_t *identity);
	int (*locate)(struct device *device, uint64_t addr, struct location *location);
	/*
	 * Gives this GPU direct access to bytes of @peer, if the hardware allows. @mapped says that
	 * they are from map(), and so need access of their own. Copies work without, through the
	 * host.
	 */
	void (*enable_peer)(struct device *device, struct device *peer, const void *addr,
			    size_t size, bool mapped);
	/* Registers host memory. Returns -EEXIST if some of it is registered already. */
	int (*pin)(struct device *device, void *addr, size_t size, bool readonly);
	void (*unpin)(struct device *device, void *addr);
	/* Allocates pinned memory in the driver. */
	int (*alloc_pinned)(struct device *device, size_t size, void **out);
	void (*free_pinned)(struct device *device, void *addr);
};

/* Describes an anonymous mapping. */
struct host_layout {
	size_t size, align; /* multiples of a page; @align is a power of two */
	size_t guard; /* inaccessible bytes on either side */
	bool dontfork;
};

/* Maps memory, in huge pages where possible, and preferably on the NUMA node of @device. */
int host_map(const struct device *device, const struct host_layout *layout, void **out);
void host_unmap(void *addr, size_t size, size_t guard);

enum pinning {
	PINNING_NONE,
	PINNING_REGISTERED, /* from host_map() */
	PINNING_ALLOCATED, /* by a driver that cannot register; only the layout's size applies */
};

/* Allocates pinned memory for a GPU, and reports in *@pinning how it must be freed. */
int device_map_pinned(struct device *device, struct host_layout layout, void **out,
		      enum pinning *pinning);
/* Frees such memory, or with PINNING_NONE memory from host_map(). It has no guards. */
void device_unmap_pinned(struct device *device, void *addr, size_t size, enum pinning pinning);

extern const struct device_memory_ops host_memory_ops;

#endif /* DEVICE_MEMORY_H */
