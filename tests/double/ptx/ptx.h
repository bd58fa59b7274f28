/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Runtime support for the C that translate.py generates. Every register is a uint64_t, and an
 * instruction casts its operands to its own type.
 */
#ifndef PTX_H
#define PTX_H

#include <string.h>

#include "driver/emulated_kernel.h"
#include "ptx/cvt.h"

struct thread {
	struct launch_dim nctaid, ntid, ctaid, tid;
};

/* A GPU needs an access aligned to its whole vector. The double reports the trap as that fault. */
static inline void *aligned(uint64_t address, size_t size)
{
	if (address % size)
		__builtin_trap();
	return (void *)(uintptr_t)address;
}

/* PTX clamps the count, where C leaves a large one undefined. */
static inline uint64_t shift_left(uint64_t value, uint32_t count)
{
	return count < 64 ? value << count : 0;
}

static inline uint64_t shift_right(uint64_t value, uint32_t count)
{
	return count < 64 ? value >> count : 0;
}

static inline uint64_t shift_right_signed(int64_t value, uint32_t count)
{
	return value >> (count < 64 ? count : 63);
}

static inline uint64_t insert_bits(uint64_t field, uint64_t into, uint8_t start, uint8_t length)
{
	uint64_t mask = shift_left(shift_left(1, length) - 1, start);

	return (into & ~mask) | (shift_left(field, start) & mask);
}

/* Each nibble of @selectors picks a byte. Its top bit replicates that byte's sign. */
static inline uint32_t permute(uint32_t low, uint32_t high, uint32_t selectors)
{
	uint32_t result = 0;

	for (int i = 0; i < 4; i++, selectors >>= 4) {
		int8_t byte = ((uint64_t)high << 32 | low) >> (selectors & 7) * 8;

		result |= (uint32_t)(uint8_t)(selectors & 8 ? byte >> 7 : byte) << i * 8;
	}
	return result;
}

static inline uint64_t leading_zeros(uint64_t value, int bits)
{
	return value ? __builtin_clzll(value) - (64 - bits) : bits;
}

/* In reverse, because a GPU guarantees no order. */
#define for_each_index(index, dim)                      \
	for ((index).z = (dim).z; (index).z--;)         \
		for ((index).y = (dim).y; (index).y--;) \
			for ((index).x = (dim).x; (index).x--;)

/* Defines the emulated kernel for a translated entry point whose parameters have these sizes. */
#define PTX_EMULATED_KERNEL(name, ...)                                                            \
	static void name##_run(struct launch_dim grid, struct launch_dim block, const void *args, \
			       const struct param *params)                                        \
	{                                                                                         \
		struct thread t = { grid, block };                                                \
                                                                                                  \
		for_each_index(t.ctaid, grid)                                                     \
			for_each_index(t.tid, block)                                              \
				name(&t, args, params);                                           \
	}                                                                                         \
	static const size_t name##_sizes[] = { __VA_ARGS__ };                                     \
	static const struct emulated_kernel name##_emulated = {                                   \
		#name, sizeof(name##_sizes) / sizeof(size_t), name##_sizes, name##_run            \
	};                                                                                        \
	static const struct emulated_kernel *name##_listed                                        \
		__attribute__((used, section("emulated_kernels"))) = &name##_emulated

#endif /* PTX_H */
