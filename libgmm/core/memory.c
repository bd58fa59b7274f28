// SPDX-License-Identifier: MIT
#include <sys/mman.h>

#include "core/limits.h"
#include "core/memory.h"
#include "core/util.h"

void *calloc_table(size_t size, void **allocation)
{
	size_t huge = huge_page_size(), align = size >= huge ? huge : CACHE_LINE;
	char *raw = calloc(1, size + align), *table;

	if (!raw)
		return NULL;
	table = raw + (-(uintptr_t)raw & (align - 1));
	if (size >= huge)
		madvise(table, align_down(size, huge), MADV_HUGEPAGE);
	*allocation = raw;
	return table;
}
