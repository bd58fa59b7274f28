/* SPDX-License-Identifier: GPL-2.0 */
/* A thread's floating-point mode, and modes that would break a cast that depended on it. */
#ifndef FP_MODE_H
#define FP_MODE_H

#include <stdint.h>

#ifdef __x86_64__
#include <xmmintrin.h>

/* Flush to zero, denormals are zero, three ways to round, every exception unmasked, and all. */
static const uint64_t hostile_modes[] = { 0x9f80, 0x1fc0, 0x3f80, 0x5f80, 0x7f80, 0x0000, 0xe040 };

static inline uint64_t get_mode(void)
{
	return _mm_getcsr();
}

static inline void set_mode(uint64_t mode)
{
	_mm_setcsr(mode);
}

#else

/* Flush to zero, three ways to round, default NaNs, Arm's other halves, and all with traps. */
static const uint64_t hostile_modes[] = { 1 << 24, 1 << 22, 2 << 22,  3 << 22,
					  1 << 25, 1 << 26, 0x7c89f00 };

static inline uint64_t get_mode(void)
{
	uint64_t mode;

	__asm__ volatile("mrs %0, fpcr" : "=r"(mode));
	return mode;
}

static inline void set_mode(uint64_t mode)
{
	__asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}

#endif

#define NR_MODES (sizeof(hostile_modes) / sizeof(hostile_modes[0]))

#endif /* FP_MODE_H */
