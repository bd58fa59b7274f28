/* SPDX-License-Identifier: MIT */
/* What this process may use. */
#ifndef CORE_LIMITS_H
#define CORE_LIMITS_H

#include <stddef.h>
#include <stdint.h>

unsigned int limit_cpus(void);
uint64_t limit_memory(void);
size_t page_size(void);
/* The size of a transparent huge page, or a stand-in where there is no useful one. */
size_t huge_page_size(void);

#endif /* CORE_LIMITS_H */
