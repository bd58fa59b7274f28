/* SPDX-License-Identifier: MIT */
/* A growable array. A zeroed one is empty; release it with free() of its @at. */
#ifndef CORE_VEC_H
#define CORE_VEC_H

#include <stdlib.h>

#define VEC(type)                       \
	struct {                        \
		typeof(type) *at;       \
		size_t count, capacity; \
	}

int vec_grow(void *at, size_t *capacity, size_t need, size_t size);

/* Grows the capacity to at least @need elements, and zeroes the new ones. Returns 0 or -ENOMEM. */
#define vec_reserve(v, need) \
	((need) <= (v)->capacity ? 0 : vec_grow(&(v)->at, &(v)->capacity, need, sizeof(*(v)->at)))

/* qsort() must not be given the NULL of an empty array. */
#define vec_sort(v, by) ((v)->count ? qsort((v)->at, (v)->count, sizeof(*(v)->at), by) : (void)0)

/* Appends a value. Returns 0 or -ENOMEM. */
#define vec_push(v, ...)                                     \
	({                                                   \
		int ret_ = vec_reserve(v, (v)->count + 1);   \
                                                             \
		if (!ret_)                                   \
			(v)->at[(v)->count++] = __VA_ARGS__; \
		ret_;                                        \
	})

#endif /* CORE_VEC_H */
