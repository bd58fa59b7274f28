/* SPDX-License-Identifier: MIT */
/*
 * The conversion of one element, which defines the bits that both backends produce. It uses only
 * integer arithmetic, so neither the floating-point mode nor the GPU can change a result.
 *
 * A *narrow* type is a floating-point type of 8 or 16 bits. An element is *decoded* to F32 and
 * *encoded* from there, except that an integer goes directly to F64. If decoding must drop bits and
 * the target is narrow, it rounds *to odd*: the last bit kept records whether any were lost, so
 * that the value is only really rounded once, by encoding.
 *
 * A NaN keeps its sign and as much of its payload as fits, and becomes quiet.
 *
 * cuda/cvt.h says how the GPU's own instructions match this.
 */
#ifndef DEVICE_CONVERT_H
#define DEVICE_CONVERT_H

#include <stdbool.h>

#include "device/element.h"

#define F32_ABS 0x7fffffffU
#define F32_INFINITY 0x7f800000U
#define F32_QUIET 0x00400000U
#define F64_INFINITY 0x7ff0000000000000ULL
#define F64_QUIET 0x0008000000000000ULL

/*
 * The fraction bits that rounding to odd keeps: two more than F16 has. With so few, a value is
 * exact even as a subnormal F32, unless BF16 rounds it to 0 anyway.
 */
#define ODD_BITS 12

/* The dtypes that can be cast, apart from the copies of a dtype to itself. */
#define NARROW_DTYPES(X) X(GMM_F16) X(GMM_BF16) X(GMM_F8_E4M3) X(GMM_F8_E5M2)
#define SMALL_INTEGER_DTYPES(X) X(GMM_BOOL) X(GMM_U8) X(GMM_I8) X(GMM_U16) X(GMM_I16)
#define LARGE_INTEGER_DTYPES(X) X(GMM_U32) X(GMM_I32) X(GMM_U64) X(GMM_I64)
/* All but F32, which needs neither step. */
#define ENCODED_DTYPES(X) X(GMM_F64) NARROW_DTYPES(X)
#define DECODED_DTYPES(X) ENCODED_DTYPES(X) SMALL_INTEGER_DTYPES(X) LARGE_INTEGER_DTYPES(X)

ELEMENT_INLINE bool is_large_integer(uint32_t dtype)
{
	return dtype == GMM_U32 || dtype == GMM_I32 || dtype == GMM_U64 || dtype == GMM_I64;
}

ELEMENT_INLINE bool is_signed_integer(uint32_t dtype)
{
	return dtype == GMM_I8 || dtype == GMM_I16 || dtype == GMM_I32 || dtype == GMM_I64;
}

struct narrow_format {
	uint32_t sign; /* the index of the sign bit */
	uint32_t fraction; /* the number of fraction bits */
	uint32_t rebias; /* F32's exponent bias minus this type's */
	uint32_t overflow; /* infinity, or F8_E4M3's one NaN */
};

ELEMENT_INLINE struct narrow_format narrow_of(uint32_t dtype)
{
	const struct narrow_format f16 = { 15, 10, 112, 0x7c00 }, bf16 = { 15, 7, 0, 0x7f80 };
	const struct narrow_format e4m3 = { 7, 3, 120, 0x7f }, e5m2 = { 7, 2, 112, 0x7c };

	if (dtype == GMM_F16)
		return f16;
	if (dtype == GMM_BF16)
		return bf16;
	return dtype == GMM_F8_E4M3 ? e4m3 : e5m2;
}

/* @x must not be 0. */
ELEMENT_INLINE uint32_t leading_zeros(uint64_t x)
{
#ifdef __CUDA_ARCH__
	return __clzll(x);
#else
	return __builtin_clzll(x);
#endif
}

/* Shifts right, rounding to nearest even. The top bit of @x must be clear, and @shift not 0. */
ELEMENT_INLINE uint32_t shift_round32(uint32_t x, uint32_t shift)
{
	return (x + (1U << (shift - 1)) - 1 + (x >> shift & 1)) >> shift;
}

ELEMENT_INLINE uint64_t shift_round64(uint64_t x, uint32_t shift)
{
	return (x + (1ULL << (shift - 1)) - 1 + (x >> shift & 1)) >> shift;
}

/* Clears the low @bits of @x, and sets the next if any of them was set. */
ELEMENT_INLINE uint64_t round_to_odd(uint64_t x, uint32_t bits)
{
	const uint64_t low = (1ULL << bits) - 1;

	return (x | ((x & low) + low)) & ~low;
}

/* Here and below, the leading 1 and any carry from rounding overflow into the exponent. */
ELEMENT_INLINE uint32_t narrow_from_f32(uint32_t bits, uint32_t to, bool saturate)
{
	const struct narrow_format n = narrow_of(to);
	const uint32_t drop = 23 - n.fraction, limit = n.overflow - (to == GMM_F8_E4M3 && saturate);
	uint32_t abs = bits & F32_ABS, exp = abs >> 23, out;

	if (abs > F32_INFINITY) {
		out = n.overflow | ((abs | F32_QUIET) & 0x7fffff) >> drop;
	} else if (to == GMM_BF16) {
		out = shift_round32(abs, drop);
	} else {
		/* A subnormal loses a bit for each step below the smallest normal exponent. */
		uint32_t below = exp > n.rebias ? 0 : n.rebias + 1 - exp;
		uint32_t shift = drop + below < 31 ? drop + below : 31;

		out = shift_round32(abs - ((n.rebias - below) << 23), shift);
		out = out < limit ? out : limit;
	}
	return bits >> 31 << n.sign | out;
}

ELEMENT_INLINE uint32_t f32_from_narrow(uint32_t bits, uint32_t from)
{
	const struct narrow_format n = narrow_of(from);
	uint32_t sign = bits >> n.sign << 31, abs = bits & ((1U << n.sign) - 1);
	uint32_t wide = abs << (23 - n.fraction), below;

	if (from == GMM_F8_E4M3 && abs == n.overflow)
		return sign | F32_INFINITY | F32_QUIET;
	if (abs >= n.overflow)
		return sign | F32_INFINITY | wide | (abs > n.overflow ? F32_QUIET : 0);
	if (from == GMM_BF16 || !abs)
		return sign | wide;
	below = abs >> n.fraction ? 0 : leading_zeros(wide) - 40;
	return sign | ((wide << below) + ((n.rebias - below) << 23));
}

ELEMENT_INLINE uint32_t f32_from_f64(uint64_t bits)
{
	const uint32_t rebias = 1023 - 127;
	uint64_t abs = bits << 1 >> 1, out;
	uint32_t exp = abs >> 52, below = exp > rebias ? 0 : rebias + 1 - exp;

	if (abs > F64_INFINITY) {
		out = F32_INFINITY | F32_QUIET | (abs >> 29 & 0x7fffff);
	} else if (below > 24) {
		out = 0;
	} else {
		out = shift_round64(abs - ((uint64_t)(rebias - below) << 52), 29 + below);
		out = out < F32_INFINITY ? out : F32_INFINITY;
	}
	return bits >> 63 << 31 | out;
}

ELEMENT_INLINE uint64_t f64_from_f32(uint32_t bits)
{
	uint64_t sign = (uint64_t)(bits >> 31) << 63, abs = bits & F32_ABS, below;

	if (abs >= F32_INFINITY)
		return sign | F64_INFINITY | abs << 29 | (abs > F32_INFINITY ? F64_QUIET : 0);
	if (!abs)
		return sign;
	below = abs >> 23 ? 0 : leading_zeros(abs) - 40;
	return sign | ((abs << (29 + below)) + ((1023 - 127 - below) << 52));
}

/* @to is F32 or F64. */
ELEMENT_INLINE uint64_t float_from_integer(uint64_t bits, uint32_t from, uint32_t to, bool odd)
{
	const uint32_t fraction = to == GMM_F64 ? 52 : 23, bias = to == GMM_F64 ? 1023 : 127;
	const uint32_t top = 8 * element_width(from) - 1;
	uint64_t sign = is_signed_integer(from) ? bits >> top : 0;
	uint64_t abs = sign ? (2ULL << top) - bits : bits;
	uint32_t zeros;

	if (!abs)
		return 0;
	zeros = leading_zeros(abs);
	/* The leading 1 goes to bit 62, which leaves room for a carry. */
	abs = round_to_odd(abs << zeros, odd ? 63 - ODD_BITS : 1) >> 1;
	return sign << (8 * element_width(to) - 1) |
	       (shift_round64(abs, 62 - fraction) + ((uint64_t)(bias + 62 - zeros) << fraction));
}

/* @bits is zero-extended. @odd is set if the result will be encoded as a narrow type. */
ELEMENT_INLINE uint32_t decode_element(uint64_t bits, uint32_t from, bool odd)
{
	switch (from) {
	case GMM_F64:
		return f32_from_f64(odd ? round_to_odd(bits, 52 - ODD_BITS) : bits);
	case GMM_F16:
	case GMM_BF16:
	case GMM_F8_E4M3:
	case GMM_F8_E5M2:
		return f32_from_narrow(bits, from);
	case GMM_BOOL:
		return bits ? 0x3f800000 : 0;
	default:
		return float_from_integer(bits, from, GMM_F32, odd && is_large_integer(from));
	}
}

ELEMENT_INLINE uint64_t encode_element(uint32_t bits, uint32_t to, bool saturate)
{
	return to == GMM_F64 ? f64_from_f32(bits) : narrow_from_f32(bits, to, saturate);
}

#endif /* DEVICE_CONVERT_H */
