// SPDX-License-Identifier: GPL-2.0
/*
 * cuMemAlloc(). An allocation has pages of its own in an arena that all devices share, and
 * ends as close to the guard page after them as its alignment allows.
 */
#include <sys/mman.h>

#include "memory.h"
#include "work.h"

#define ALIGNMENT 256
/* For guard pages and holes, so that the device fills before the arena does. */
#define ARENA_SLACK (4096 * MIB)

static struct range arena;
static uintptr_t last_freed;

bool arena_contains(uintptr_t address)
{
	return range_contains(&arena, address, 1);
}

static bool arena_create(void)
{
	size_t size = config.devices * config.memory + ARENA_SLACK;

	arena.start = address_space_take(size, page_size());
	arena.end = arena.start ? arena.start + size : 0;
	return arena.start;
}

static bool is_free(uintptr_t start, size_t span)
{
	return range_contains(&arena, start, span) &&
	       !ranges_find(&regions, start - page_size(), span + page_size());
}

/* Finds @span bytes, guard page included: at the last freed address, or else the first fit. */
static uintptr_t find_free_range(size_t span)
{
	uintptr_t at = arena.start;

	if (is_free(last_freed, span))
		return last_freed;
	for (size_t i = 0; i < regions.count; i++) {
		const struct region *next = (struct region *)regions.at[i];

		if (!next->context)
			continue;
		if (next->pages.start - at >= span)
			break;
		at = next->pages.end + page_size();
	}
	return range_contains(&arena, at, span) ? at : 0;
}

static CUresult mem_alloc(CUdeviceptr *out, size_t size)
{
	size_t length = align_up(size, page_size());
	CUcontext context = context_current();
	struct region *region;
	struct block *block;
	uintptr_t at, start;

	if (!out || !size)
		return CUDA_ERROR_INVALID_VALUE;
	if (size > config.memory || (!arena.end && !arena_create()))
		return CUDA_ERROR_OUT_OF_MEMORY;
	at = find_free_range(length + page_size());
	block = at ? block_new(context->device, length) : NULL;
	if (!block)
		return CUDA_ERROR_OUT_OF_MEMORY;

	start = at + length - align_up(size, ALIGNMENT);
	region = region_new(block, at, (struct range){ start, start + size });
	region->context = context;
	region->buffer_id = buffer_ids_take(1);
	region->access[context->device] = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
	counters.allocations++;
	*out = start;
	return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *dptr, size_t bytesize)
{
	return CALL(NEED_CONTEXT, capture_check_unsafe() ?: mem_alloc(dptr, bytesize));
}

static void allocation_free(struct region *region)
{
	last_freed = region->pages.start;
	madvise((void *)last_freed, region->block->size, MADV_DONTNEED);
	block_free(region->block);
	region_free(region);
	counters.allocations--;
}

static CUresult mem_free(uintptr_t address)
{
	struct region *region = region_at(address);

	if (!region || !region->context || region->range.start != address)
		return CUDA_ERROR_INVALID_VALUE;
	if (queue_uses_range(&region->range, PLACE_DEVICE))
		die("cuMemFree(%p): queued work still needs it; wait first", (void *)address);
	allocation_free(region);
	return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr dptr)
{
	return CALL(NEED_CONTEXT, before_free() ?: mem_free(dptr));
}

void allocation_free_all(CUcontext context)
{
	for (size_t i = regions.count; i--;) {
		struct region *region = (struct region *)regions.at[i];

		if (region->context == context)
			allocation_free(region);
	}
}
