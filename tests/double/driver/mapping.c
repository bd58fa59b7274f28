// SPDX-License-Identifier: GPL-2.0
/*
 * Physical memory and its mappings. A block is backed by an inaccessible shared mapping, and
 * cuMemMap() makes a second view of that, so the contents outlive any one address.
 */
#include <sys/mman.h>
#include <unistd.h>

#include "memory.h"
#include "work.h"

/* The handle is valid for cuMemMap() only while the client holds a reference. */
static const struct handle_type block_type = { .part = true };
static struct block *blocks;

static CUresult location_check(const CUmemLocation *location)
{
	if (location->type == CU_MEM_LOCATION_TYPE_DEVICE)
		return device_check(location->id);
	if (location->type == CU_MEM_LOCATION_TYPE_INVALID)
		return CUDA_ERROR_INVALID_VALUE;
	return CUDA_ERROR_NOT_SUPPORTED;
}

static CUresult properties_check(const CUmemAllocationProp *properties)
{
	if (!properties || properties->type != CU_MEM_ALLOCATION_TYPE_PINNED ||
	    properties->win32HandleMetaData)
		return CUDA_ERROR_INVALID_VALUE;
	if (properties->requestedHandleTypes & ~CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
		return CUDA_ERROR_NOT_SUPPORTED;
	return location_check(&properties->location);
}

static CUresult get_granularity(size_t *out, const CUmemAllocationProp *properties,
				CUmemAllocationGranularity_flags option)
{
	if (config.no_vmm)
		return CUDA_ERROR_NOT_SUPPORTED;
	if (option > CU_MEM_ALLOC_GRANULARITY_RECOMMENDED)
		return CUDA_ERROR_INVALID_VALUE;
	return properties_check(properties) ?: PUT(out, config.granule);
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *prop,
				       CUmemAllocationGranularity_flags option)
{
	return CALL(NEED_INIT, get_granularity(granularity, prop, option));
}

static CUmemGenericAllocationHandle block_get(struct block *block)
{
	block->handle_refs++;
	counters.handles++;
	return (uintptr_t)block->handle;
}

static void block_free_if_unused(struct block *block)
{
	struct block **link = &blocks;

	if (block->handle_refs || block->mappings)
		return;
	while (*link != block)
		link = &(*link)->next;
	*link = block->next;
	handle_free(&block_type, block->handle);
	munmap(block->backing, block->size);
	if (block->fd >= 0)
		close(block->fd);
	block_free(block);
}

CUresult mapping_add_block(struct block *block, int fd, CUmemGenericAllocationHandle *out)
{
	block->fd = fd;
	block->backing = mmap(NULL, block->size, PROT_NONE,
			      MAP_SHARED | MAP_NORESERVE | (fd < 0 ? MAP_ANONYMOUS : 0), fd, 0);
	if (block->backing == MAP_FAILED) {
		if (fd >= 0)
			close(fd);
		block_free(block);
		return CUDA_ERROR_OUT_OF_MEMORY;
	}
	/* A child would keep the pages alive. */
	madvise(block->backing, block->size, MADV_DONTFORK);
	block->handle = handle_new(&block_type, block);
	block->next = blocks;
	blocks = block;
	*out = block_get(block);
	return CUDA_SUCCESS;
}

static CUresult create(CUmemGenericAllocationHandle *out, size_t size,
		       const CUmemAllocationProp *properties, unsigned long long flags)
{
	CUresult result = properties_check(properties);
	struct block *block;
	int fd = -1;

	if (result)
		return result;
	if (!out || !size || size % config.granule || flags)
		return CUDA_ERROR_INVALID_VALUE;
	block = block_new(properties->location.id, size);
	if (!block)
		return CUDA_ERROR_OUT_OF_MEMORY;
	block->rdma = properties->allocFlags.gpuDirectRDMACapable;
	if (properties->requestedHandleTypes &&
	    ((fd = memfd_create("cuda-double", MFD_CLOEXEC)) < 0 || ftruncate(fd, (off_t)size)))
		die("memfd_create: %m");
	return mapping_add_block(block, fd, out);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
		     const CUmemAllocationProp *prop, unsigned long long flags)
{
	return CALL(NEED_NO_FAULT, vmm_check() ?: create(handle, size, prop, flags));
}

struct block *mapping_block(CUmemGenericAllocationHandle handle)
{
	struct block *block = handle_get(&block_type, (void *)handle);

	return block && block->handle_refs ? block : NULL;
}

static CUresult release(struct block *block)
{
	if (!block)
		return CUDA_ERROR_INVALID_VALUE;
	block->handle_refs--;
	counters.handles--;
	block_free_if_unused(block);
	return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
	return CALL(NEED_NO_FAULT, vmm_check() ?: release(mapping_block(handle)));
}

static struct region *mapping_at(uintptr_t address)
{
	struct region *region = region_at(address);

	return region && !region->context ? region : NULL;
}

static CUresult retain(CUmemGenericAllocationHandle *out, const struct region *mapping)
{
	return mapping ? PUT(out, block_get(mapping->block)) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *addr)
{
	return CALL(NEED_NO_FAULT, vmm_check() ?: retain(handle, mapping_at((uintptr_t)addr)));
}

static CUresult map(uintptr_t start, size_t size, size_t offset, struct block *block,
		    unsigned long long flags)
{
	const struct reservation *reservation = reservation_at(start);
	struct region *mapping;

	if (!block || !size || (start | size) % config.granule || size > block->size || offset ||
	    flags)
		return CUDA_ERROR_INVALID_VALUE;
	if (!reservation || !range_contains(&reservation->range, start, size) ||
	    ranges_find(&regions, start, size))
		return CUDA_ERROR_INVALID_VALUE;
	if (size < block->size)
		return CUDA_ERROR_NOT_SUPPORTED;
	/* An old size of zero asks for another view of the same pages. */
	if (mremap(block->backing, 0, size, MREMAP_MAYMOVE | MREMAP_FIXED, start) == MAP_FAILED)
		die("mremap: %m");

	mapping = region_new(block, start, (struct range){ start, start + size });
	mapping->buffer_id =
		reservation->first_id + (start - reservation->range.start) / config.granule;
	if (config.remap_new_id)
		mapping->buffer_id = buffer_ids_take(1);
	block->mappings++;
	counters.mappings++;
	return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
		  unsigned long long flags)
{
	return CALL(NEED_NO_FAULT,
		    vmm_check() ?: map(ptr, size, offset, mapping_block(handle), flags));
}

static bool is_whole_mappings(uintptr_t start, size_t size)
{
	uintptr_t at = start;

	while (at - start < size) {
		const struct region *mapping = mapping_at(at);

		if (!mapping || mapping->range.start != at)
			return false;
		at = mapping->range.end;
	}
	return size && at - start == size;
}

static void mapping_free(struct region *mapping)
{
	struct block *block = mapping->block;

	address_space_clear(mapping->range.start, block->size);
	region_free(mapping);
	counters.mappings--;
	block->mappings--;
	block_free_if_unused(block);
}

static CUresult before_change(void)
{
	return vmm_check() ?: queue_drain_if(config.free_waits);
}

static CUresult unmap(uintptr_t start, size_t size)
{
	struct range range = { start, start + size };

	if (!is_whole_mappings(start, size))
		return CUDA_ERROR_INVALID_VALUE;
	if (queue_uses_range(&range, PLACE_DEVICE))
		die("cuMemUnmap(%p): queued work still needs it; wait first", (void *)start);
	while (start < range.end) {
		struct region *mapping = mapping_at(start);

		start = mapping->range.end;
		mapping_free(mapping);
	}
	return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr ptr, size_t size)
{
	return CALL(NEED_NO_FAULT, before_change() ?: unmap(ptr, size));
}

static CUresult access_check(const CUmemAccessDesc *access)
{
	if (access->flags != CU_MEM_ACCESS_FLAGS_PROT_NONE &&
	    access->flags != CU_MEM_ACCESS_FLAGS_PROT_READ &&
	    access->flags != CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
		return CUDA_ERROR_INVALID_VALUE;
	return location_check(&access->location);
}

static void mapping_grant(struct region *mapping, const CUmemAccessDesc *access)
{
	CUmemAccess_flags *flags = &mapping->access[access->location.id];

	if ((*flags & ~access->flags) && queue_uses_range(&mapping->range, PLACE_DEVICE))
		die("cuMemSetAccess(%p): queued work still needs it; wait first",
		    (void *)mapping->range.start);
	*flags = access->flags;
}

static CUresult set_access(uintptr_t start, size_t size, const CUmemAccessDesc *list, size_t count)
{
	if (!list || !count || !is_whole_mappings(start, size))
		return CUDA_ERROR_INVALID_VALUE;
	for (size_t i = 0; i < count; i++) {
		CUresult result = access_check(&list[i]);

		if (result)
			return result;
	}
	for (uintptr_t at = start; at < start + size; at = mapping_at(at)->range.end)
		for (size_t i = 0; i < count; i++)
			mapping_grant(mapping_at(at), &list[i]);
	return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc *desc, size_t count)
{
	return CALL(NEED_NO_FAULT, before_change() ?: set_access(ptr, size, desc, count));
}

static CUresult get_access(unsigned long long *out, const CUmemLocation *location,
			   const struct region *mapping)
{
	if (!location || !mapping)
		return CUDA_ERROR_INVALID_VALUE;
	return location_check(location) ?: PUT(out, mapping->access[location->id]);
}

CUresult cuMemGetAccess(unsigned long long *flags, const CUmemLocation *location, CUdeviceptr ptr)
{
	return CALL(NEED_NO_FAULT, get_access(flags, location, mapping_at(ptr)));
}

/* Every context has been destroyed, so every remaining region is a mapping. */
void mapping_free_all(void)
{
	for (size_t i = regions.count; i--;)
		mapping_free((struct region *)regions.at[i]);
	while (blocks)
		release(blocks);
}
