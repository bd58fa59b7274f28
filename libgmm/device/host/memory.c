// SPDX-License-Identifier: MIT
#include <sys/mman.h>

#include "core/error.h"
#include "device/device.h"

int host_map(size_t size, size_t align, void **out)
{
	char *raw, *start;

	raw = mmap(NULL, size + align, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (raw == MAP_FAILED)
		return no_memory();

	start = raw + (align_up((uintptr_t)raw, align) - (uintptr_t)raw);
	if (start != raw)
		munmap(raw, start - raw);
	munmap(start + size, raw + align - start);

	/* Faults are most of the cost of filling new memory, and this saves 511 in 512. */
	madvise(start, size, MADV_HUGEPAGE);
	*out = start;
	return 0;
}
