/* SPDX-License-Identifier: MIT */
/*
 * A *unit* is one kind of CPU's way to decode and encode dense elements, in the
 * words of device/convert.h. All units give the same bits for a whole cast.
 */
#ifndef DEVICE_HOST_UNIT_H
#define DEVICE_HOST_UNIT_H

#include "core/util.h"

/* A vector unit takes only multiples of this many elements. */
#define UNIT_BLOCK 32

enum unit_flags {
	UNIT_ODD = 1 << 0,
	UNIT_SATURATE = 1 << 1,
	UNIT_STREAM = 1 << 2, /* bypass the cache; the output starts on a cache line */
};

struct unit {
	const char *name;
	/*
	 * The rest may be called only between these, which put the thread in the default
	 * floating-point mode and back. Streamed output is visible after leave().
	 */
	uint64_t (*enter)(void);
	void (*leave)(uint64_t mode);
	void (*decode)(void *f32, const void *src, size_t count, uint32_t from, uint32_t flags);
	void (*encode)(void *dst, const void *f32, size_t count, uint32_t to, uint32_t flags);
};

extern const struct unit portable_unit;

/* The fastest that this CPU has. */
const struct unit *best_unit(void);

/* Takes the integers that F32 cannot hold. */
void integers_to_f64(void *dst, const void *src, size_t count, uint32_t from);

#endif /* DEVICE_HOST_UNIT_H */
