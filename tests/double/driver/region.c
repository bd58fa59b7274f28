// SPDX-License-Identifier: GPL-2.0
/*
 * Device memory is normally PROT_NONE. A copy or a kernel unprotects the part that it needs, a
 * window at a time, and protects it again before the lock is dropped. A window is filled with junk
 * on its first access, so that untouched memory costs nothing.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>

#include "memory.h"

#define WINDOW (256UL << 10)

struct ranges regions;

/*
 * The unprotected regions. The list is intrusive because a fault handler adds to it and cannot
 * allocate.
 */
static struct region *unprotected;

/* A logical clock that orders the creation of blocks, regions and copies. */
uint64_t memory_tick(void)
{
	static uint64_t now;

	return ++now;
}

/* Returns NULL if the device is out of memory. */
struct block *block_new(CUdevice device, size_t size)
{
	struct block *block;

	if (!device_charge(device, size))
		return NULL;
	block = xcalloc(sizeof(*block) + howmany(size, WINDOW));
	block->device = device;
	block->id = memory_tick();
	block->size = size;
	return block;
}

void block_free(struct block *block)
{
	device_uncharge(block->device, block->size);
	free(block);
}

void block_touch(struct block *block)
{
	memset(block->touched, true, howmany(block->size, WINDOW));
}

struct region *region_new(struct block *block, uintptr_t first_page, struct range range)
{
	struct region *region = xcalloc(sizeof(*region));

	region->range = range;
	region->pages = (struct range){ first_page, first_page + block->size };
	region->block = block;
	region->created_at = memory_tick();
	ranges_add(&regions, &region->range);
	return region;
}

void region_free(struct region *region)
{
	ranges_remove(&regions, &region->range);
	free(region);
}

struct region *region_at(uintptr_t address)
{
	return (struct region *)ranges_find(&regions, address, 1);
}

/* Returns whether @address is in device address space, mapped or not. */
bool memory_is_device(uintptr_t address)
{
	return arena_contains(address) || reservation_at(address);
}

static CUmemAccess_flags rights(const struct region *region, CUdevice device)
{
	return region->access[device == AS_OWNER ? region->block->device : device];
}

/* Only mappings can be adjacent, so a range that leaves an allocation fails. */
bool memory_allows(uintptr_t start, size_t size, CUdevice device, bool written)
{
	CUmemAccess_flags needed =
		written ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_READ;

	for (uintptr_t at = start; at - start < size;) {
		const struct region *region = region_at(at);

		if (!region || (rights(region, device) & needed) != needed)
			return false;
		at = region->range.end;
	}
	return true;
}

bool memory_remapped(uintptr_t start, size_t size, uint64_t since)
{
	for (const struct region *region = region_at(start); region;
	     region = region->range.end - start < size ? region_at(region->range.end) : NULL)
		if (!region->context && region->created_at > since)
			return true;
	return false;
}

static void protect(uintptr_t start, uintptr_t end, int protection)
{
	if (mprotect((void *)start, end - start, protection))
		die("mprotect: %m");
}

static void region_unprotect(struct region *region, uintptr_t start, uintptr_t end, bool writable)
{
	const struct range *pages = &region->pages;

	start = pages->start + align_down(start - pages->start, WINDOW);
	end = MIN(pages->start + align_up(end - pages->start, WINDOW), pages->end);
	protect(start, end, PROT_READ | PROT_WRITE);
	for (uintptr_t at = start; at < end; at += WINDOW) {
		bool *touched = &region->block->touched[(at - pages->start) / WINDOW];

		if (!*touched)
			memset((void *)at, JUNK, MIN(WINDOW, end - at));
		*touched = true;
	}
	if (!writable)
		protect(start, end, PROT_READ);

	if (!region->unprotected.end) {
		region->unprotected.start = start;
		region->next_unprotected = unprotected;
		unprotected = region;
	}
	region->unprotected.start = MIN(region->unprotected.start, start);
	region->unprotected.end = MAX(region->unprotected.end, end);
}

/*
 * Unprotects the range. Returns false unless memory_allows() it. Called from the fault handler too.
 */
bool memory_unprotect(uintptr_t start, size_t size, CUdevice device, bool written)
{
	if (!memory_allows(start, size, device, written))
		return false;
	for (uintptr_t at = start; at < start + size;) {
		struct region *region = region_at(at);

		region_unprotect(region, at, MIN(start + size, region->range.end),
				 rights(region, device) == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
		at = region->range.end;
	}
	return true;
}

void memory_protect(void)
{
	for (; unprotected; unprotected = unprotected->next_unprotected) {
		protect(unprotected->unprotected.start, unprotected->unprotected.end, PROT_NONE);
		unprotected->unprotected = (struct range){};
	}
}
