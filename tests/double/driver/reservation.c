// SPDX-License-Identifier: GPL-2.0
/*
 * Reserved addresses. A device address is the host's too, so a reservation is an inaccessible
 * mapping of the process, with a guard page on each side.
 */
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/param.h>

#include "memory.h"
#include "work.h"

#define ADDRESS_LIMIT (1UL << 47)
#define EMPTY (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

static struct ranges reservations;
static uintptr_t last_freed;

uint64_t buffer_ids_take(size_t count)
{
	static uint64_t next = 1;

	next += count;
	return next - count;
}

const struct reservation *reservation_at(uintptr_t address)
{
	return (struct reservation *)ranges_find(&reservations, address, 1);
}

CUresult vmm_check(void)
{
	return config.no_vmm ? CUDA_ERROR_NOT_SUPPORTED : capture_check_maybe_unsafe();
}

/*
 * The result is a little above a multiple of 4 GiB. A small 32-bit argument with the top of
 * an old device pointer in its padding then does not seem to point into device memory.
 */
uintptr_t address_space_take(size_t size, size_t alignment)
{
	size_t period = MAX(4096 * MIB, alignment), offset = align_up(64 * MIB + 1, alignment);
	size_t whole = period + offset + size + page_size();
	char *base = mmap(NULL, whole, PROT_NONE, EMPTY, -1, 0), *start, *end;

	if (base == MAP_FAILED)
		return 0;
	start = (char *)align_up((uintptr_t)base, period) + offset;
	end = start + size + page_size();
	munmap(base, start - page_size() - base);
	munmap(end, base + whole - end);
	/* This only saves time. */
	madvise(start, size, MADV_DONTFORK);
	return (uintptr_t)start;
}

static bool address_space_take_at(uintptr_t start, size_t size, size_t alignment)
{
	void *wanted = (void *)(start - page_size()), *got;

	if (!start || start % alignment)
		return false;
	/* Without the flag, the kernel may move a large mapping to align it. */
	got = mmap(wanted, size + 2 * page_size(), PROT_NONE, EMPTY | MAP_FIXED_NOREPLACE, -1, 0);
	if (got != wanted && got != MAP_FAILED)
		munmap(got, size + 2 * page_size());
	return got == wanted;
}

void address_space_clear(uintptr_t start, size_t size)
{
	if (mmap((void *)start, size, PROT_NONE, EMPTY | MAP_FIXED, -1, 0) == MAP_FAILED)
		die("mmap: %m");
}

static void address_space_free(uintptr_t start, size_t size)
{
	munmap((void *)(start - page_size()), size + 2 * page_size());
}

/* Chooses an address. If the hint is not honoured, the result is never the hinted address. */
static uintptr_t place(size_t size, size_t alignment, uintptr_t hint)
{
	uintptr_t start;

	if (!config.no_fixed_address && address_space_take_at(hint, size, alignment))
		return hint;
	if (last_freed != hint && address_space_take_at(last_freed, size, alignment))
		return last_freed;
	start = address_space_take(size, alignment);
	if (start && start == hint) {
		start = address_space_take(size, alignment);
		address_space_free(hint, size);
	}
	return start;
}

static CUresult reserve(CUdeviceptr *out, size_t size, size_t alignment, uintptr_t hint,
			unsigned long long flags)
{
	struct reservation *reservation;
	uintptr_t start;

	if (!out || !size || (size | hint) % page_size() || (alignment & (alignment - 1)) || flags)
		return CUDA_ERROR_INVALID_VALUE;
	if (size >= ADDRESS_LIMIT || alignment >= ADDRESS_LIMIT)
		return CUDA_ERROR_OUT_OF_MEMORY;
	start = place(size, MAX(alignment, config.granule), hint);
	if (!start)
		return CUDA_ERROR_OUT_OF_MEMORY;

	reservation = xcalloc(sizeof(*reservation));
	reservation->range = (struct range){ start, start + size };
	reservation->first_id = buffer_ids_take(howmany(size, config.granule));
	ranges_add(&reservations, &reservation->range);
	counters.reservations++;
	*out = start;
	return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *ptr, size_t size, size_t alignment, CUdeviceptr addr,
			     unsigned long long flags)
{
	return CALL(NEED_NO_FAULT, vmm_check() ?: reserve(ptr, size, alignment, addr, flags));
}

static void reservation_free(struct range *range)
{
	last_freed = range->start;
	address_space_free(range->start, range->end - range->start);
	ranges_remove(&reservations, range);
	counters.reservations--;
	free(range);
}

static CUresult address_free(uintptr_t start, size_t size)
{
	struct range *range = ranges_find(&reservations, start, 1);

	if (!range || range->start != start || range->end - start != size ||
	    ranges_find(&regions, start, size))
		return CUDA_ERROR_INVALID_VALUE;
	reservation_free(range);
	return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size)
{
	return CALL(NEED_NO_FAULT, vmm_check() ?: address_free(ptr, size));
}

void reservation_free_all(void)
{
	for (size_t i = reservations.count; i--;)
		reservation_free(reservations.at[i]);
}
