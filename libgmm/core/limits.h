/* SPDX-License-Identifier: MIT */
/* The CPUs and memory that this process may use, cgroups included, and the sizes of pages. */
#ifndef CORE_LIMITS_H
#define CORE_LIMITS_H

#include <stdint.h>
#include <unistd.h>

unsigned int limits_cpus(void);
uint64_t limits_memory(void);
/* Returns how much of that is free now, or is page cache that can be reclaimed. */
uint64_t limits_available_memory(void);
/* Returns the size of a transparent huge page, or 2 MiB if there is no usable one. */
size_t limits_huge_page_size(void);

#define page_size() ((size_t)sysconf(_SC_PAGESIZE))

#endif /* CORE_LIMITS_H */
