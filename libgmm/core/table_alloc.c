// SPDX-License-Identifier: MIT
#include <sys/mman.h>

#include "core/limits.h"
#include "core/table_alloc.h"
#include "core/util.h"

void *table_alloc_zeroed(size_t size, void **allocation)
{
	size_t huge = limits_huge_page_size(), align = size >= huge / 2 ? huge : CACHE_LINE;
	char *raw = calloc(1, align_up(size, align) + align), *table;

	if (!raw)
		return NULL;
	table = raw + (-(uintptr_t)raw & (align - 1));
	if (align == huge)
		madvise(table, align_up(size, huge), MADV_HUGEPAGE);
	*allocation = raw;
	return table;
}
