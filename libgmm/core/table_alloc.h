/* SPDX-License-Identifier: MIT */
#ifndef CORE_TABLE_ALLOC_H
#define CORE_TABLE_ALLOC_H

#include <stddef.h>

/*
 * Allocates zeroed memory for a table with random access. It is aligned to a cache line and, if
 * large, in huge pages, since TLB misses would dominate a lookup. Release it with
 * free(*@allocation).
 */
void *table_alloc_zeroed(size_t size, void **allocation);

#endif /* CORE_TABLE_ALLOC_H */
