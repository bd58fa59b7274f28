// SPDX-License-Identifier: MIT
/* Casts for little-endian arm64, where every CPU has NEON. */
#include "device/host/cast.h"

#ifdef __AARCH64EL__
#include <arm_neon.h>

#define VECTOR_BYTES 16
#define VECTOR_TARGET
#include "device/host/cast_simd.h"

VECTOR_INLINE vu32 load_small(const void *src, uint32_t width, bool is_signed)
{
	uint32_t word;
	uint8x8_t bytes;

	if (width == 2)
		return is_signed ? (vu32)vmovl_s16(vld1_s16(src)) : (vu32)vmovl_u16(vld1_u16(src));
	memcpy(&word, src, sizeof(word));
	bytes = vcreate_u8(word);
	if (is_signed)
		return (vu32)vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u8(bytes))));
	return (vu32)vmovl_u16(vget_low_u16(vmovl_u8(bytes)));
}

VECTOR_INLINE vu32 load_f16(const void *src)
{
	return (vu32)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(src)));
}

VECTOR_INLINE vu32 load_widened(const void *src)
{
	return (vu32)vcvt_f64_f32(vreinterpret_f32_u32(vld1_u32(src)));
}

/* Ignores @stream: Arm's cores detect a long run of stores, and then bypass the cache. */
VECTOR_INLINE void store(void *dst, vu32 v, bool stream)
{
	memcpy(dst, &v, sizeof(v));
}

VECTOR_INLINE vu16 at_most(vu16 v, uint16_t limit)
{
	return (vu16)vminq_u16((uint16x8_t)v, vdupq_n_u16(limit));
}

VECTOR_INLINE vu32 pack_f64_to_f32(vu64 a, vu64 b)
{
	return (vu32)vcvt_high_f32_f64(vcvt_f32_f64((float64x2_t)a), (float64x2_t)b);
}

VECTOR_INLINE vu32 pack_f32_to_f16(vu32 a, vu32 b)
{
	return (vu32)vcvt_high_f16_f32(vcvt_f16_f32((float32x4_t)a), (float32x4_t)b);
}

VECTOR_INLINE vu32 pack_to_16(vu32 a, vu32 b)
{
	return (vu32)vuzp1q_u16((uint16x8_t)a, (uint16x8_t)b);
}

VECTOR_INLINE vu32 pack_to_8(vu16 a, vu16 b)
{
	return (vu32)vuzp1q_u8((uint8x16_t)a, (uint8x16_t)b);
}

/* @mode has FPCR (the controls) in its high half, and FPSR (the exception flags) in its low. */
static void set_mode(uint64_t mode)
{
	__asm__ volatile("msr fpcr, %0; msr fpsr, %1"
			 :
			 : "r"(mode >> 32), "r"(mode & UINT32_MAX)
			 : "memory");
}

/* Mode 0 means: round to nearest, keep subnormals and NaN payloads, IEEE halves, no traps. */
static uint64_t neon_enter(void)
{
	uint64_t control, status;

	__asm__ volatile("mrs %0, fpcr; mrs %1, fpsr" : "=r"(control), "=r"(status));
	set_mode(0);
	return control << 32 | status;
}

static const struct cast_isa neon_isa = {
	.name = "NEON",
	.enter = neon_enter,
	.leave = set_mode,
	.decode = vector_decode,
	.encode = vector_encode,
};

const struct cast_isa *host_best_isa(void)
{
	return &neon_isa;
}

#endif /* __AARCH64EL__ */
