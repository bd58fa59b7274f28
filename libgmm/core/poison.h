/* SPDX-License-Identifier: MIT */
/* Marks free memory for AddressSanitizer, if the program uses it. libgmm need not be built so. */
#ifndef CORE_POISON_H
#define CORE_POISON_H

#include "core/util.h"

void __asan_poison_memory_region(const volatile void *addr, size_t size) __attribute__((weak));
void __asan_unpoison_memory_region(const volatile void *addr, size_t size) __attribute__((weak));

static inline bool poisoning(void)
{
	return unlikely(__asan_poison_memory_region);
}

static inline void poison(const void *addr, size_t size)
{
	if (poisoning())
		__asan_poison_memory_region(addr, size);
}

static inline void unpoison(const void *addr, size_t size)
{
	if (poisoning())
		__asan_unpoison_memory_region(addr, size);
}

#endif /* CORE_POISON_H */
