/* SPDX-License-Identifier: MIT */
/* Casts on the CPU. This code links against nothing else in the library. */
#ifndef DEVICE_HOST_CAST_H
#define DEVICE_HOST_CAST_H

#include "device/command.h"

/* A vector implementation takes only multiples of this many elements. */
#define ISA_BLOCK 32

enum cast_isa_flags {
	ISA_ODD = 1 << 0, /* round to odd, since the target is narrow */
	ISA_SATURATE = 1 << 1,
	ISA_STREAM = 1 << 2, /* bypass the cache; the output must start on a cache line */
};

/*
 * Decoding and encoding of dense elements (see device/convert.h) with one instruction set. All
 * implementations produce the same bits for a whole cast.
 */
struct cast_isa {
	const char *name;
	/* Optional. Sets the default floating-point mode, and returns the thread's old one. */
	uint64_t (*enter)(void);
	/* Set if enter() is. Restores @mode, and makes streamed output visible. */
	void (*leave)(uint64_t mode);
	/* These may be called only between enter() and leave(). */
	void (*decode)(void *f32, const void *src, size_t count, uint32_t from, uint32_t flags);
	void (*encode)(void *dst, const void *f32, size_t count, uint32_t to, uint32_t flags);
};

extern const struct cast_isa host_portable_isa;

/* Returns the fastest implementation that this CPU supports. */
const struct cast_isa *host_best_isa(void);

/* Converts 32-bit and 64-bit integers, which F32 cannot hold, directly to F64. */
void host_integers_to_f64(void *dst, const void *src, size_t count, uint32_t from);

/* Returns the amount of work in a cast command: its elements, plus a setup cost per tensor. */
uint64_t host_cast_cost(const struct command *command);

/* Does the part [@begin, @end) of that work. Disjoint parts write different elements. */
void host_cast(const struct cast_isa *isa, const struct command *command, uint64_t begin,
	       uint64_t end);

#endif /* DEVICE_HOST_CAST_H */
