/* SPDX-License-Identifier: MIT */
/*
 * The two steps of convert.h, decoding to F32 and encoding from it, by the GPU's own instructions.
 *
 * PTX's cvt.rn rounds to nearest even and, without .ftz, keeps subnormals. It differs from
 * convert.h in two ways: a NaN's sign and payload are unspecified, and a cvt to an 8-bit float
 * always saturates. So a result is valid unless the decoded value exceeds cvt_limit(), and the
 * caller must then replace it with convert.h's.
 *
 * The instructions are spelled out, so that no compiler option can add .ftz or fuse them. A *pair*
 * is two narrow elements packed as in memory; decoding ignores any bits above them. Without
 * nvcc, convert.h does the work.
 */
#ifndef DEVICE_CUDA_CVT_H
#define DEVICE_CUDA_CVT_H

#include "device/convert.h"

#define F32_E4M3_MAX 0x43e00000U /* 448 */
#define F32_E5M2_MAX 0x47600000U /* 57344 */

ELEMENT_INLINE uint32_t cvt_limit(uint32_t to, uint32_t from, bool saturate)
{
	if (from == GMM_F8_E4M3 || (to == GMM_F8_E4M3 && !saturate))
		return F32_E4M3_MAX;
	return to == GMM_F8_E5M2 ? F32_E5M2_MAX : F32_INFINITY;
}

#ifdef __CUDA_ARCH__

/* A NaN exceeds every limit. */
ELEMENT_INLINE bool cvt_exceeds(uint32_t f32, uint32_t limit)
{
	return !(fabsf(__uint_as_float(f32)) <= __uint_as_float(limit));
}

ELEMENT_INLINE void cvt_decode_f16_pair(uint32_t *f32, uint32_t pair)
{
	uint16_t low, high;

	asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
	asm("cvt.f32.f16 %0, %1;" : "=r"(f32[0]) : "h"(low));
	asm("cvt.f32.f16 %0, %1;" : "=r"(f32[1]) : "h"(high));
}

/* Each F8_E5M2 is the upper byte of the same value in F16. */
ELEMENT_INLINE uint32_t cvt_upper_bytes(uint32_t pair)
{
	return __byte_perm(pair, 0, 0x1404);
}

ELEMENT_INLINE void cvt_decode_e4m3_pair(uint32_t *f32, uint32_t pair)
{
#if __CUDA_ARCH__ >= 890
	asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((uint16_t)pair));
	cvt_decode_f16_pair(f32, pair);
#else
	/* With one more exponent bit, it is an F16 of 1/256 the value. The NaN comes out as 480. */
	pair = cvt_upper_bytes(pair);
	cvt_decode_f16_pair(f32, (pair & 0x80008000) | (pair >> 1 & 0x3f803f80));
	asm("mul.rn.f32 %0, %0, 0f43800000;" : "+r"(f32[0]));
	asm("mul.rn.f32 %0, %0, 0f43800000;" : "+r"(f32[1]));
#endif
}

ELEMENT_INLINE void cvt_decode_pair(uint32_t *f32, uint32_t pair, uint32_t from)
{
	if (from == GMM_BF16) {
		f32[0] = pair << 16;
		f32[1] = pair & 0xffff0000;
	} else if (from == GMM_F8_E4M3) {
		cvt_decode_e4m3_pair(f32, pair);
	} else {
		cvt_decode_f16_pair(f32, from == GMM_F16 ? pair : cvt_upper_bytes(pair));
	}
}

ELEMENT_INLINE uint32_t cvt_encode_16_bit_pair(const uint32_t *f32, uint32_t to)
{
#if __CUDA_ARCH__ >= 800
	uint32_t pair;

	if (to == GMM_F16)
		asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "r"(f32[0]), "r"(f32[1]));
	else
		asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "r"(f32[0]), "r"(f32[1]));
	return pair;
#else
	uint16_t low, high;

	/* Only a NaN can carry into its sign. */
	if (to == GMM_BF16)
		return shift_round32(f32[0], 16) | shift_round32(f32[1], 16) << 16;
	asm("cvt.rn.f16.f32 %0, %1;" : "=h"(low) : "r"(f32[0]));
	asm("cvt.rn.f16.f32 %0, %1;" : "=h"(high) : "r"(f32[1]));
	return low | (uint32_t)high << 16;
#endif
}

/*
 * Saturates, like the cvt that these GPUs lack. Adding a power of two whose last bit is worth as
 * much as the result's does the rounding, and leaves the result's digits in the lowest bits.
 */
ELEMENT_INLINE uint32_t cvt_encode_by_adding(uint32_t f32, uint32_t to)
{
	const struct narrow_format n = narrow_of(to);
	const uint32_t drop = 23 - n.fraction, least = (n.rebias + 1) << 23;
	const uint32_t abs = min(f32 & F32_ABS, to == GMM_F8_E4M3 ? F32_E4M3_MAX : F32_E5M2_MAX);
	const uint32_t exp = max(abs & F32_INFINITY, least);
	uint32_t sum;

	asm("add.rn.f32 %0, %1, %2;" : "=r"(sum) : "r"(abs), "r"(exp + (drop << 23)));
	return (f32 >> 24 & 0x80) | ((sum + ((exp - least) >> drop)) & 0x7f);
}

ELEMENT_INLINE uint32_t cvt_encode_8_bit_pair(const uint32_t *f32, uint32_t to)
{
#if __CUDA_ARCH__ >= 890
	const uint32_t low = f32[0], high = f32[1];
	uint16_t pair;

	if (to == GMM_F8_E4M3)
		asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "r"(low), "r"(high));
	else
		asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "r"(low), "r"(high));
	return pair;
#else
	return cvt_encode_by_adding(f32[0], to) | cvt_encode_by_adding(f32[1], to) << 8;
#endif
}

ELEMENT_INLINE uint32_t cvt_encode_pair(const uint32_t *f32, uint32_t to)
{
	return element_width(to) == 2 ? cvt_encode_16_bit_pair(f32, to) :
					cvt_encode_8_bit_pair(f32, to);
}

ELEMENT_INLINE uint64_t cvt_f64_from_f32(uint32_t f32)
{
	uint64_t f64;

	asm("cvt.f64.f32 %0, %1;" : "=l"(f64) : "r"(f32));
	return f64;
}

/* Runs @instruction with the integer type of @from as its source's. */
#define CVT_INTEGER(instruction, result, bits, from)                                      \
	do {                                                                              \
		const uint32_t unused = 32 - 8 * min(element_width(from), 4U);            \
		const int32_t extended = (int32_t)((bits) << unused) >> unused;           \
                                                                                          \
		if ((from) == GMM_I64)                                                    \
			asm(instruction ".s64 %0, %1;" : result : "l"(bits));             \
		else if ((from) == GMM_U64)                                               \
			asm(instruction ".u64 %0, %1;" : result : "l"(bits));             \
		else if (is_signed_integer(from))                                         \
			asm(instruction ".s32 %0, %1;" : result : "r"(extended));         \
		else                                                                      \
			asm(instruction ".u32 %0, %1;" : result : "r"((uint32_t)(bits))); \
	} while (0)

ELEMENT_INLINE uint64_t cvt_f64_from_integer(uint64_t bits, uint32_t from)
{
	uint64_t f64;

	CVT_INTEGER("cvt.rn.f64", "=l"(f64), bits, from);
	return f64;
}

/* Of the two neighbours of an inexact value, exactly one is odd. */
ELEMENT_INLINE uint32_t cvt_odd_from_integer(uint64_t bits, uint32_t from)
{
	uint32_t below, above;

	CVT_INTEGER("cvt.rm.f32", "=r"(below), bits, from);
	CVT_INTEGER("cvt.rp.f32", "=r"(above), bits, from);
	return below & 1 ? below : above;
}

/* @from is F64, BOOL or an integer. @odd is set if the result will be encoded as a narrow type. */
ELEMENT_INLINE uint32_t cvt_decode(uint64_t bits, uint32_t from, bool odd)
{
	uint32_t f32;

	if (from == GMM_BOOL)
		return decode_element(bits, from, odd);
	if (odd && is_large_integer(from))
		return cvt_odd_from_integer(bits, from);
	if (from == GMM_F64) {
		bits = odd ? round_to_odd(bits, 52 - ODD_BITS) : bits;
		asm("cvt.rn.f32.f64 %0, %1;" : "=r"(f32) : "l"(bits));
	} else {
		CVT_INTEGER("cvt.rn.f32", "=r"(f32), bits, from);
	}
	return f32;
}

#else

ELEMENT_INLINE bool cvt_exceeds(uint32_t f32, uint32_t limit)
{
	return (f32 & F32_ABS) > limit;
}

ELEMENT_INLINE void cvt_decode_pair(uint32_t *f32, uint32_t pair, uint32_t from)
{
	const uint32_t bits = 8 * element_width(from), mask = (1U << bits) - 1;

	f32[0] = f32_from_narrow(pair & mask, from);
	f32[1] = f32_from_narrow(pair >> bits & mask, from);
}

ELEMENT_INLINE uint32_t cvt_encode_pair(const uint32_t *f32, uint32_t to)
{
	const uint32_t high = narrow_from_f32(f32[1], to, true);

	return narrow_from_f32(f32[0], to, true) | high << 8 * element_width(to);
}

ELEMENT_INLINE uint64_t cvt_f64_from_f32(uint32_t f32)
{
	return f64_from_f32(f32);
}

ELEMENT_INLINE uint64_t cvt_f64_from_integer(uint64_t bits, uint32_t from)
{
	return float_from_integer(bits, from, GMM_F64, false);
}

ELEMENT_INLINE uint32_t cvt_decode(uint64_t bits, uint32_t from, bool odd)
{
	return decode_element(bits, from, odd);
}

#endif /* __CUDA_ARCH__ */

#endif /* DEVICE_CUDA_CVT_H */
