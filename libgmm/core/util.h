/* SPDX-License-Identifier: MIT */
#ifndef CORE_UTIL_H
#define CORE_UTIL_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#define CACHE_LINE 64
#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

#define ARRAY_SIZE(a) (sizeof(a) / sizeof((a)[0]))
#define container_of(ptr, type, member) ((type *)((char *)(ptr)-offsetof(type, member)))
#define likely(x) __builtin_expect(!!(x), 1)
#define unlikely(x) __builtin_expect(!!(x), 0)
#define noinline __attribute__((noinline))
#define __printf(a, b) __attribute__((format(printf, a, b)))

#define load_relaxed(p) atomic_load_explicit(p, memory_order_relaxed)
#define load_acquire(p) atomic_load_explicit(p, memory_order_acquire)
#define store_relaxed(p, v) atomic_store_explicit(p, v, memory_order_relaxed)
#define store_release(p, v) atomic_store_explicit(p, v, memory_order_release)

/* Returns -1, 0 or 1, for qsort(). */
#define compare(a, b) (((a) > (b)) - ((a) < (b)))

/* For qsort() and bsearch() on uint64_t values, or on structs whose first member is one. */
static inline int by_first_u64(const void *a, const void *b)
{
	return compare(*(const uint64_t *)a, *(const uint64_t *)b);
}

/*
 * Binary search: returns the first index @i below @count for which @cond is true, or else @count.
 * @cond must be true for all later indices too.
 */
/* NOLINTBEGIN(bugprone-macro-parentheses): the macro declares @i */
#define first_index(i, count, cond)                           \
	({                                                    \
		size_t low_ = 0, high_ = (count);             \
                                                              \
		while (low_ < high_) {                        \
			size_t i = low_ + (high_ - low_) / 2; \
                                                              \
			if (cond)                             \
				high_ = i;                    \
			else                                  \
				low_ = i + 1;                 \
		}                                             \
		low_;                                         \
	})
/* NOLINTEND(bugprone-macro-parentheses) */

static inline uint64_t min_u64(uint64_t a, uint64_t b)
{
	return a < b ? a : b;
}

static inline uint64_t max_u64(uint64_t a, uint64_t b)
{
	return a > b ? a : b;
}

static inline uint64_t div_up(uint64_t n, uint64_t d)
{
	return n / d + !!(n % d);
}

/* @to must be a power of two. */
static inline uint64_t align_down(uint64_t n, uint64_t to)
{
	return n & ~(to - 1);
}

static inline uint64_t align_up(uint64_t n, uint64_t to)
{
	return align_down(n + to - 1, to);
}

/* Spreads nearby values, such as addresses, over all 64 bits. */
static inline uint64_t hash_u64(uint64_t x)
{
	x *= 0x9e3779b97f4a7c15;
	x ^= x >> 32;
	x *= 0x9e3779b97f4a7c15;
	return x ^ x >> 29;
}

/* Like calloc(), but NULL always means failure, even if @count is 0. */
static inline void *new_array(size_t count, size_t size)
{
	return calloc(count ? count : 1, size);
}

#endif /* CORE_UTIL_H */
