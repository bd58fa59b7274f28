// SPDX-License-Identifier: GPL-2.0
/*
 * Device memory is an arena that nothing may touch. A copy or a kernel opens the part
 * that it needs, a granule at a time, and closes it before the lock is dropped.
 *
 * An allocation has pages of its own and ends as close to the guard page after them as
 * its alignment allows. It gets its junk when it is first opened, so that untouched
 * memory costs nothing.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>

#include "driver.h"

#define ARENA_SIZE (16UL << 30)
#define GRANULE (2UL << 20)
#define ALIGNMENT 256
#define JUNK 0xdb

struct allocation {
	struct range range;
	struct range pages;
	bool touched[]; /* one for each granule */
};

static struct ranges allocations;
static struct range arena;
static struct range opened;
static uintptr_t last_freed;

static struct allocation *allocation_find(uintptr_t start, size_t size)
{
	struct range *range = ranges_find(&allocations, start, 1);

	return range && range_holds(range, start, size) ? (struct allocation *)range : NULL;
}

bool memory_is_device(uintptr_t address)
{
	return range_holds(&arena, address, 1);
}

bool memory_is_allocated(uintptr_t start, size_t size)
{
	return allocation_find(start, size) != NULL;
}

static void protect(uintptr_t start, uintptr_t end, int protection)
{
	if (mprotect((void *)start, end - start, protection))
		die("mprotect: %m");
}

static void open_granule(struct allocation *allocation, uintptr_t granule)
{
	uintptr_t start = MAX(granule, allocation->pages.start);
	uintptr_t end = MIN(granule + GRANULE, allocation->pages.end);
	bool *touched = &allocation->touched[granule / GRANULE - allocation->pages.start / GRANULE];

	protect(start, end, PROT_READ | PROT_WRITE);
	opened.start = opened.end ? MIN(opened.start, start) : start;
	opened.end = MAX(opened.end, end);
	if (!*touched)
		memset((void *)start, JUNK, end - start);
	*touched = true;
}

/* False unless one allocation holds the range. A twin's fault handler calls this. */
bool memory_open(uintptr_t start, size_t size)
{
	struct allocation *allocation = allocation_find(start, size);

	if (!allocation)
		return false;
	for (uintptr_t at = align_down(start, GRANULE); at < start + size; at += GRANULE)
		open_granule(allocation, at);
	return true;
}

void memory_close(void)
{
	if (opened.end)
		protect(opened.start, opened.end, PROT_NONE);
	opened = (struct range){};
}

/*
 * The arena starts a little above a multiple of 4 GiB. A small 32-bit argument with the top
 * of an old device pointer in its padding then does not seem to point into an allocation.
 */
static bool arena_create(void)
{
	const size_t period = 4UL << 30, offset = 64UL << 20, size = period + offset + ARENA_SIZE;
	void *base =
		mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	if (base == MAP_FAILED)
		return false;
	/* Both only save time. */
	madvise(base, size, MADV_HUGEPAGE);
	madvise(base, size, MADV_DONTFORK);
	arena.start = align_up((uintptr_t)base, period) + offset;
	arena.end = arena.start + ARENA_SIZE;
	return true;
}

static bool is_vacant(uintptr_t start, size_t span)
{
	return range_holds(&arena, start, span) &&
	       !ranges_find(&allocations, start - page_size(), span + page_size());
}

/* Finds @span bytes, guard included: where the last free was, or else the first fit. */
static uintptr_t find_room(size_t span)
{
	uintptr_t at = arena.start;

	if (is_vacant(last_freed, span))
		return last_freed;
	for (size_t i = 0; i < allocations.count; i++) {
		const struct allocation *next = (struct allocation *)allocations.at[i];

		if (next->pages.start - at >= span)
			break;
		at = next->pages.end + page_size();
	}
	return range_holds(&arena, at, span) ? at : 0;
}

static CUresult mem_alloc(CUdeviceptr *out, size_t size)
{
	size_t length = align_up(size, page_size());
	struct allocation *allocation;
	uintptr_t at;

	if (!out || !size)
		return CUDA_ERROR_INVALID_VALUE;
	if (size > ARENA_SIZE || (!arena.end && !arena_create()))
		return CUDA_ERROR_OUT_OF_MEMORY;
	at = find_room(length + page_size());
	if (!at)
		return CUDA_ERROR_OUT_OF_MEMORY;

	allocation = xcalloc(sizeof(*allocation) + length / GRANULE + 2);
	allocation->pages = (struct range){ at, at + length };
	allocation->range.start = at + length - align_up(size, ALIGNMENT);
	allocation->range.end = allocation->range.start + size;
	ranges_add(&allocations, &allocation->range);
	counters.allocations++;
	*out = allocation->range.start;
	return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *dptr, size_t bytesize)
{
	return CALL(NEED_CONTEXT, mem_alloc(dptr, bytesize));
}

static void allocation_free(struct allocation *allocation)
{
	last_freed = allocation->pages.start;
	madvise((void *)last_freed, allocation->pages.end - last_freed, MADV_DONTNEED);
	ranges_remove(&allocations, &allocation->range);
	counters.allocations--;
	free(allocation);
}

static CUresult mem_free(uintptr_t address)
{
	struct allocation *allocation = allocation_find(address, 1);

	if (!allocation || allocation->range.start != address)
		return CUDA_ERROR_INVALID_VALUE;
	if (queue_uses_range(&allocation->range, PLACE_DEVICE))
		die("cuMemFree(%p): queued work still needs it; wait first", (void *)address);
	allocation_free(allocation);
	return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr dptr)
{
	return CALL(NEED_CONTEXT, mem_free(dptr));
}

void memory_free_all(void)
{
	for (size_t i = allocations.count; i--;)
		allocation_free((struct allocation *)allocations.at[i]);
}
