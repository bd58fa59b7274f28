/* SPDX-License-Identifier: MIT */
/*
 * The vector form of device/convert.h, written with the compiler's generic vectors. Unlike the
 * scalar form it uses floating-point instructions, and so needs the default floating-point mode.
 *
 * The including file defines VECTOR_BYTES and VECTOR_TARGET before it includes this, and afterwards
 * the functions that are only declared here.
 */
#ifndef DEVICE_HOST_CAST_SIMD_H
#define DEVICE_HOST_CAST_SIMD_H

#include <string.h>

#include "device/convert.h"
#include "device/host/cast.h"

#define LANES (VECTOR_BYTES / 4)
/* In bytes. The hardware prefetcher does not read far enough ahead to saturate memory. */
#define PREFETCH_AHEAD 2048
#define VECTOR_INLINE ELEMENT_INLINE VECTOR_TARGET

typedef uint16_t vu16 __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t vi16 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t vu32 __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t vi32 __attribute__((vector_size(VECTOR_BYTES)));
typedef float vf32 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t vu64 __attribute__((vector_size(VECTOR_BYTES)));
typedef double vf64 __attribute__((vector_size(VECTOR_BYTES)));

/* Loads LANES integers of 8 or 16 bits, and extends them to 32. */
VECTOR_INLINE vu32 load_small(const void *src, uint32_t width, bool is_signed);
VECTOR_INLINE vu32 load_f16(const void *src);
/* Loads LANES / 2 F32 elements, and converts them to F64. */
VECTOR_INLINE vu32 load_widened(const void *src);
VECTOR_INLINE void store(void *dst, vu32 v, bool stream);
VECTOR_INLINE vu16 at_most(vu16 v, uint16_t limit);
/* The pack functions narrow the lanes of @a, then @b, into one vector. Integers must fit. */
VECTOR_INLINE vu32 pack_f64_to_f32(vu64 a, vu64 b);
VECTOR_INLINE vu32 pack_f32_to_f16(vu32 a, vu32 b);
VECTOR_INLINE vu32 pack_to_16(vu32 a, vu32 b);
VECTOR_INLINE vu32 pack_to_8(vu16 a, vu16 b);

#define splat(x) ((vu32){} + (x))
#define pick(mask, yes, no) (((mask) & (yes)) | (~(mask) & (no)))
/* Like round_to_odd(), which is also correct for two's complement. */
#define lanes_to_odd(x, low) (((x) | (((x) & (low)) + (low))) & ~(low))

VECTOR_INLINE vu32 load(const char *src, size_t nth)
{
	vu32 v;

	memcpy(&v, src + nth * VECTOR_BYTES, sizeof(v));
	return v;
}

/* Returns a mask of the lanes that are greater than @b. All values must be below 2^31. */
VECTOR_INLINE vu32 greater_than(vu32 a, uint32_t b)
{
	return (vu32)((vi32)a > (int32_t)b);
}

VECTOR_INLINE vu32 f32_of(vu32 integers)
{
	return (vu32) __builtin_convertvector((vi32)integers, vf32);
}

VECTOR_INLINE vu32 quieted(vu32 f32)
{
	return f32 | (greater_than(f32 & F32_ABS, F32_INFINITY) & F32_QUIET);
}

VECTOR_INLINE vu32 encode_bf16(vu32 f32)
{
	vu32 nan = greater_than(f32 & F32_ABS, F32_INFINITY);

	return pick(nan, f32 | F32_QUIET, f32 + 0x7fff + (f32 >> 16 & 1)) >> 16;
}

/*
 * An 8-bit float is a truncated F16, once F8_E4M3 is scaled so that its subnormals start where
 * F16's do. After rounding to odd with two spare bits, a value is exact in F16, unless it is so
 * large or so small that the difference does not matter.
 */
VECTOR_INLINE vu32 exact_in_f16(vu32 f32, uint32_t to)
{
	f32 = lanes_to_odd(f32, (1U << (21 - narrow_of(to).fraction)) - 1);
	return to == GMM_F8_E4M3 ? (vu32)((vf32)f32 * 0x1p-8F) : f32;
}

/* Takes two vectors, since 16-bit lanes process twice as many elements at once. */
VECTOR_INLINE vu16 encode_f8(vu32 a, vu32 b, uint32_t to, bool saturate)
{
	vu16 f16 = (vu16)pack_f32_to_f16(exact_in_f16(a, to), exact_in_f16(b, to));
	vu16 abs = f16 & 0x7fff, nan = (vu16)((vi16)abs > 0x7c00), out;

	if (to == GMM_F8_E5M2)
		return (f16 + (~nan & (0x7f + (f16 >> 8 & 1)))) >> 8;
	out = at_most((abs + 0x3f + (abs >> 7 & 1)) >> 7, narrow_of(to).overflow - saturate);
	return (saturate ? out | (nan & 1) : out) | f16 >> 15 << 7;
}

VECTOR_INLINE vu32 decode_f8(vu32 bits, uint32_t from)
{
	const struct narrow_format n = narrow_of(from);
	vu32 abs = bits & 0x7f, wide = abs << (23 - n.fraction), out;
	vf32 min_subnormal = (vf32)splat((n.rebias + 1 - n.fraction) << 23);

	out = pick(greater_than(abs, (1U << n.fraction) - 1), wide + (n.rebias << 23),
		   (vu32)((vf32)f32_of(abs) * min_subnormal));
	out = pick(greater_than(abs, n.overflow - 1),
		   from == GMM_F8_E4M3 ? splat(F32_INFINITY | F32_QUIET) :
					 quieted(wide | F32_INFINITY),
		   out);
	return out | bits >> 7 << 31;
}

/* Rounds to odd at a fixed bit, which leaves at least 16 bits of any value too large for F32. */
VECTOR_INLINE vu32 decode_int32(vu32 x, bool is_signed, bool odd)
{
	if (odd)
		x = pick((vu32)((is_signed ? x + (1U << 23) : x) >> 24 == 0), x,
			 lanes_to_odd(x, 0xffU));
	if (is_signed)
		return f32_of(x);
	return (vu32)((vf32)f32_of(x >> 16) * 0x1p16F + (vf32)f32_of(x & 0xffff));
}

/* Converts to F64, likewise rounded to odd. Each 32-bit half becomes the fraction of a constant. */
VECTOR_INLINE vu64 widen_int64(vu64 x, bool is_signed)
{
	vf64 high, low;

	x = pick((vu64)((is_signed ? x + (1ULL << 52) : x) >> 53 == 0), x,
		 lanes_to_odd(x, 0x7ffULL));
	high = (vf64)(x >> 32 ^ (is_signed ? 0x4530000080000000 : 0x4530000000000000));
	low = (vf64)((x & 0xffffffff) | 0x4330000000000000);
	return (vu64)(high - (0x1p84 + 0x1p52 + (is_signed ? 0x1p63 : 0)) + low);
}

VECTOR_INLINE vu64 load_f64(const char *src, size_t nth, uint32_t from, bool odd)
{
	vu64 x = (vu64)load(src, nth);

	if (from != GMM_F64)
		x = widen_int64(x, from == GMM_I64);
	return odd ? lanes_to_odd(x, (1ULL << (52 - ODD_BITS)) - 1) : x;
}

/* Decodes enough input for one vector of F32. */
VECTOR_INLINE vu32 decode_vector(const char *src, uint32_t from, bool odd)
{
	switch (from) {
	case GMM_F64:
	case GMM_I64:
	case GMM_U64:
		return pack_f64_to_f32(load_f64(src, 0, from, odd), load_f64(src, 1, from, odd));
	case GMM_I32:
	case GMM_U32:
		return decode_int32(load(src, 0), from == GMM_I32, odd);
	case GMM_F16:
		return load_f16(src);
	case GMM_BF16:
		return quieted(load_small(src, 2, false) << 16);
	case GMM_F8_E4M3:
	case GMM_F8_E5M2:
		return decode_f8(load_small(src, 1, false), from);
	case GMM_BOOL:
		return f32_of(greater_than(load_small(src, 1, false), 0) & 1);
	default:
		return f32_of(load_small(src, element_width(from), is_signed_integer(from)));
	}
}

/* Encodes enough F32 input for one vector of output. */
VECTOR_INLINE vu32 encode_vector(const char *f32, uint32_t to, bool saturate)
{
	switch (to) {
	case GMM_F64:
		return load_widened(f32);
	case GMM_F16:
		return pack_f32_to_f16(load(f32, 0), load(f32, 1));
	case GMM_BF16:
		return pack_to_16(encode_bf16(load(f32, 0)), encode_bf16(load(f32, 1)));
	default:
		return pack_to_8(encode_f8(load(f32, 0), load(f32, 1), to, saturate),
				 encode_f8(load(f32, 2), load(f32, 3), to, saturate));
	}
}

/* Prefetches later input. Prefetching past its end is harmless. */
VECTOR_INLINE void prefetch(const char *src, size_t size)
{
#pragma GCC unroll 4
	for (size_t at = 0; at < size; at += CACHE_LINE)
		__builtin_prefetch((const void *)((uintptr_t)src + PREFETCH_AHEAD + at));
}

VECTOR_INLINE void decode_all(char *f32, const char *src, size_t count, uint32_t from,
			      uint32_t flags)
{
	const size_t width = element_width(from);

	for (size_t i = 0; i < count; i += LANES, f32 += VECTOR_BYTES, src += LANES * width) {
		prefetch(src, LANES * width);
		store(f32, decode_vector(src, from, flags & ISA_ODD), flags & ISA_STREAM);
	}
}

static VECTOR_TARGET void vector_decode(void *f32, const void *src, size_t count, uint32_t from,
					uint32_t flags)
{
	switch (from) {
#define CASE(dtype) \
	case dtype: \
		return decode_all(f32, src, count, dtype, flags);
		DECODED_DTYPES(CASE)
#undef CASE
	}
}

VECTOR_INLINE void encode_all(char *dst, const char *f32, size_t count, uint32_t to, bool saturate,
			      bool stream)
{
	const size_t step = VECTOR_BYTES / element_width(to);

	for (size_t i = 0; i < count; i += step, dst += VECTOR_BYTES, f32 += 4 * step) {
		prefetch(f32, 4 * step);
		store(dst, encode_vector(f32, to, saturate), stream);
	}
}

static VECTOR_TARGET void vector_encode(void *dst, const void *f32, size_t count, uint32_t to,
					uint32_t flags)
{
	if (to == GMM_F8_E4M3 && flags & ISA_SATURATE)
		return encode_all(dst, f32, count, GMM_F8_E4M3, true, flags & ISA_STREAM);

	switch (to) {
#define CASE(dtype) \
	case dtype: \
		return encode_all(dst, f32, count, dtype, false, flags & ISA_STREAM);
		ENCODED_DTYPES(CASE)
#undef CASE
	}
}

#endif /* DEVICE_HOST_CAST_SIMD_H */
