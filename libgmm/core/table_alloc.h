/* SPDX-License-Identifier: MIT */
#ifndef CORE_MEMORY_H
#define CORE_MEMORY_H

#include <stddef.h>

/*
 * Zeroed memory for a table that is read at random: aligned to a cache line and,
 * if it is large, in huge pages, since TLB misses would be most of a look-up.
 * *@allocation is what to free().
 */
void *calloc_table(size_t size, void **allocation);

#endif /* CORE_MEMORY_H */
