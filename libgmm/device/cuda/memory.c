// SPDX-License-Identifier: MIT
/* The CUDA backend's memory operations. */
#include <fcntl.h>

#include "device/cuda/driver.h"

/* CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, which toolkits and drivers before 12.2 lack. */
#define ATTRIBUTE_NUMA_NODE ((CUdevice_attribute)134)

/* Mappings belong to no context, so they outlive a reset and must be released after one too. */
#define release_anyway(dev, name, ...) \
	((void)cuda_retry_once(cuda_call_in(dev, false, name, __VA_ARGS__)))

static CUmemAllocationProp allocation_prop(const struct cuda_device *dev)
{
	return (CUmemAllocationProp){ .type = CU_MEM_ALLOCATION_TYPE_PINNED,
				      .location = { CU_MEM_LOCATION_TYPE_DEVICE, dev->ordinal } };
}

static int query_physical_flag(struct cuda_device *dev, CUdevice_attribute attribute, uint32_t flag)
{
	int supported = 0,
	    ret = cuda_do(dev, DeviceGetAttribute, &supported, attribute, dev->device);

	dev->base.physical_flags |= supported ? flag : 0;
	return ret;
}

int cuda_query_memory(struct cuda_device *dev)
{
	CUmemAllocationProp prop = allocation_prop(dev);
	size_t capacity = 0;
	int can_map = 0, ret;

	if (cuda_retry_once(cuda_call(dev, DeviceGetAttribute, &dev->base.numa_node,
				      ATTRIBUTE_NUMA_NODE, dev->device)))
		dev->base.numa_node = -1;

	ret = cuda_do(dev, DeviceTotalMem, &capacity, dev->device);
	dev->base.capacity = capacity;
	if (!ret)
		ret = cuda_do(dev, DeviceGetAttribute, &can_map,
			      CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, dev->device);
	if (ret || !can_map)
		return ret;
	ret = cuda_do(dev, MemGetAllocationGranularity, &dev->base.granule, &prop,
		      CU_MEM_ALLOC_GRANULARITY_MINIMUM);
	if (!ret)
		ret = query_physical_flag(
			dev, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
			PHYSICAL_EXPORTABLE);
	if (!ret)
		ret = query_physical_flag(
			dev, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
			PHYSICAL_RDMA);
	return ret;
}

static int cuda_alloc(struct device *device, size_t size, void **out)
{
	CUdeviceptr addr;
	int ret = cuda_do(to_cuda(device), MemAlloc, &addr, size);

	if (!ret)
		*out = (void *)(uintptr_t)addr;
	return ret;
}

static void cuda_free(struct device *device, void *addr)
{
	cuda_release(to_cuda(device), MemFree, (uintptr_t)addr);
}

static int cuda_reserve(struct device *device, void *hint, size_t size, void **out)
{
	CUdeviceptr addr;
	int ret = cuda_do(to_cuda(device), MemAddressReserve, &addr, size, device->granule,
			  (uintptr_t)hint, 0);

	if (!ret)
		*out = (void *)(uintptr_t)addr;
	return ret;
}

static void cuda_unreserve(struct device *device, void *addr, size_t size)
{
	release_anyway(to_cuda(device), MemAddressFree, (uintptr_t)addr, size);
}

static int cuda_create_physical(struct device *device, size_t size, uint32_t flags, uint64_t *out)
{
	struct cuda_device *dev = to_cuda(device);
	CUmemAllocationProp prop = allocation_prop(dev);
	CUmemGenericAllocationHandle handle;
	int ret;

	if (flags & PHYSICAL_EXPORTABLE)
		prop.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
	prop.allocFlags.gpuDirectRDMACapable = !!(flags & PHYSICAL_RDMA);
	ret = cuda_do(dev, MemCreate, &handle, size, &prop, 0);
	if (!ret)
		*out = handle;
	return ret;
}

static void cuda_release_physical(struct device *device, uint64_t handle)
{
	release_anyway(to_cuda(device), MemRelease, handle);
}

static void cuda_unmap(struct device *device, void *addr, size_t size)
{
	release_anyway(to_cuda(device), MemUnmap, (uintptr_t)addr, size);
}

static int set_access(struct cuda_device *dev, void *addr, size_t size, bool writable)
{
	CUmemAccessDesc access = { allocation_prop(dev).location,
				   writable ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE :
					      CU_MEM_ACCESS_FLAGS_PROT_READ };

	return cuda_do(dev, MemSetAccess, (uintptr_t)addr, size, &access, 1);
}

static int cuda_map(struct device *device, void *addr, size_t size, uint64_t handle, bool writable)
{
	struct cuda_device *dev = to_cuda(device);
	int ret = cuda_do(dev, MemMap, (uintptr_t)addr, size, 0, handle, 0);

	if (ret)
		return ret;
	ret = set_access(dev, addr, size, writable);
	if (ret)
		cuda_unmap(device, addr, size);
	return ret;
}

static int cuda_protect(struct device *device, void *addr, size_t size)
{
	return set_access(to_cuda(device), addr, size, false);
}

static int cuda_export_physical(struct device *device, uint64_t handle, int *out)
{
	int fd = -1, ret = cuda_do(to_cuda(device), MemExportToShareableHandle, &fd, handle,
				   CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);

	if (ret)
		return ret;
	fcntl(fd, F_SETFD, FD_CLOEXEC);
	*out = fd;
	return 0;
}

static int cuda_import_physical(struct device *device, int fd, uint64_t *out)
{
	CUmemGenericAllocationHandle handle;
	int ret = cuda_do(to_cuda(device), MemImportFromShareableHandle, &handle,
			  (void *)(intptr_t)fd, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);

	if (!ret)
		*out = handle;
	return ret;
}

/* The driver writes values of several widths, so each gets 8 zeroed bytes. */
struct pointer_attributes {
	uint64_t type, ordinal, id, plain, start, size;
};

static int get_attributes(struct cuda_device *dev, uint64_t addr, struct pointer_attributes *b)
{
	CUpointer_attribute names[] = {
		CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
		CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
		CU_POINTER_ATTRIBUTE_BUFFER_ID,
		CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
		CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
		CU_POINTER_ATTRIBUTE_RANGE_SIZE,
	};
	void *values[] = { &b->type, &b->ordinal, &b->id, &b->plain, &b->start, &b->size };

	*b = (struct pointer_attributes){};
	return cuda_do(dev, PointerGetAttributes, ARRAY_SIZE(names), names, values, addr);
}

static int get_own_attributes(struct cuda_device *dev, uint64_t addr, struct pointer_attributes *b)
{
	int ret = get_attributes(dev, addr, b);

	if (ret)
		return ret;
	if (b->type != CU_MEMORYTYPE_DEVICE || (int)b->ordinal < 0)
		return -ENOENT;
	if ((int)b->ordinal != dev->ordinal)
		return fail(-EXDEV, "it is on cuda:%d, and this context is on %s", (int)b->ordinal,
			    dev->base.name);
	return 0;
}

/*
 * Memory that is not from cuMemAlloc() may be one of many mappings in a
 * reservation, and a buffer id is not known to change when one is replaced. The
 * id of the physical block does, where the memory has one.
 */
static int narrow_to_mapping(struct cuda_device *dev, uint64_t addr, struct pointer_attributes *b)
{
	unsigned long long block = 0;
	CUdeviceptr start;
	CUresult result;
	size_t size;

	result = cuda_call(dev, MemGetAddressRange, &start, &size, addr);
	if (result == CUDA_ERROR_NOT_FOUND || result == CUDA_ERROR_INVALID_VALUE)
		return -ENOENT;
	if (result)
		return cuda_errno(dev, "cuMemGetAddressRange", result);

	result = cuda_call(dev, PointerGetAttribute, &block, CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID,
			   addr);
	if (result && result != CUDA_ERROR_INVALID_VALUE && result != CUDA_ERROR_NOT_SUPPORTED)
		return cuda_errno(dev, "cuPointerGetAttribute", result);
	b->id = hash_u64(b->id) ^ block;
	b->start = start;
	b->size = size;
	return 0;
}

static int cuda_identify(struct device *device, const void *addr, size_t size, uint64_t *identity)
{
	uint64_t start = (uintptr_t)addr, at = start;
	struct cuda_device *dev = to_cuda(device);
	struct pointer_attributes b;

	for (*identity = 0; at - start < size; at = b.start + b.size) {
		int ret = get_own_attributes(dev, at, &b);

		if (!ret && (!b.plain || at - b.start >= b.size))
			ret = narrow_to_mapping(dev, at, &b);
		if (!ret && at - b.start >= b.size)
			ret = -ENOENT;
		/* Allocations may be neighbours, but only mappings can be used as one. */
		if ((ret == -ENOENT && at != start) ||
		    (!ret && b.plain && (at != start || size > b.start + b.size - at)))
			return fail(-EFAULT, "it extends past the end of its allocation");
		if (ret)
			return ret;
		*identity = hash_u64(*identity ^ b.id);
	}
	return 0;
}

static int cuda_locate(struct device *device, uint64_t addr, struct location *location)
{
	struct cuda_device *dev = to_cuda(device);
	struct pointer_attributes b;
	int ret = get_attributes(dev, addr, &b);

	*location = (struct location){ MEMORY_PAGEABLE, addr, addr + 1 };
	if (ret || !b.type)
		return ret;
	location->kind = b.type == CU_MEMORYTYPE_HOST ? MEMORY_PINNED : MEMORY_DEVICE;
	if (location->kind == MEMORY_DEVICE && !b.plain)
		ret = narrow_to_mapping(dev, addr, &b);
	if (!ret && addr - b.start < b.size)
		*location = (struct location){ location->kind, b.start, b.start + b.size };
	return ret == -ENOENT ? 0 : ret;
}

/* Setting access may wait for the device, so it is done once for each mapping. */
static void grant_mappings(struct cuda_device *dev, struct cuda_device *peer, uint64_t at,
			   uint64_t end)
{
	CUmemAccessDesc access = { allocation_prop(dev).location,
				   CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
	unsigned long long has = 0;
	CUdeviceptr start;
	size_t size;

	for (; at < end && !cuda_call(peer, MemGetAddressRange, &start, &size, at);
	     at = start + size)
		if (!cuda_call(peer, MemGetAccess, &has, &access.location, start) &&
		    has != access.flags)
			cuda_call(peer, MemSetAccess, start, size, &access, 1);
}

/* Enabling it for the context slows the peer's cuMemAlloc(), so mappings do without that. */
static void cuda_enable_peer(struct device *device, struct device *peer, const void *addr,
			     size_t size, bool mapped)
{
	struct cuda_device *dev = to_cuda(device);
	int possible = 0;

	if (cuda_call(dev, DeviceCanAccessPeer, &possible, dev->device, to_cuda(peer)->device) ||
	    !possible)
		return;
	if (mapped)
		grant_mappings(dev, to_cuda(peer), (uintptr_t)addr, (uintptr_t)addr + size);
	else
		cuda_call(dev, CtxEnablePeerAccess, to_cuda(peer)->context, 0);
}

static int cuda_pin(struct device *device, void *addr, size_t size, bool readonly)
{
	struct cuda_device *dev = to_cuda(device);
	unsigned int flags =
		CU_MEMHOSTREGISTER_PORTABLE | (readonly ? CU_MEMHOSTREGISTER_READ_ONLY : 0);
	CUresult result = cuda_call(dev, MemHostRegister, addr, size, flags);
	int ret = cuda_errno(dev, "cuMemHostRegister", result);

	return result == CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED ? -EEXIST : ret;
}

static void cuda_unpin(struct device *device, void *addr)
{
	cuda_release(to_cuda(device), MemHostUnregister, addr);
}

static int cuda_alloc_pinned(struct device *device, size_t size, void **out)
{
	return cuda_do(to_cuda(device), MemHostAlloc, out, size, CU_MEMHOSTALLOC_PORTABLE);
}

static void cuda_free_pinned(struct device *device, void *addr)
{
	cuda_release(to_cuda(device), MemFreeHost, addr);
}

const struct device_memory_ops cuda_memory_ops = {
	.alloc = cuda_alloc,
	.free = cuda_free,
	.reserve = cuda_reserve,
	.unreserve = cuda_unreserve,
	.create_physical = cuda_create_physical,
	.release_physical = cuda_release_physical,
	.map = cuda_map,
	.unmap = cuda_unmap,
	.protect = cuda_protect,
	.export_physical = cuda_export_physical,
	.import_physical = cuda_import_physical,
	.identify = cuda_identify,
	.locate = cuda_locate,
	.enable_peer = cuda_enable_peer,
	.pin = cuda_pin,
	.unpin = cuda_unpin,
	.alloc_pinned = cuda_alloc_pinned,
	.free_pinned = cuda_free_pinned,
};
