/* SPDX-License-Identifier: GPL-2.0 */
/*
 * PTX's floating-point instructions, from the PTX ISA. Nothing is shared with libgmm's conversions
 * or with the tests' exact reference; cvt_test.cpp compares these with the CUDA headers' host code.
 *
 * The ISA says only that a NaN gives a NaN, so each such result has an arbitrary sign and payload,
 * and may be signalling.
 */
#ifndef PTX_CVT_H
#define PTX_CVT_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

struct format {
	int exponent_bits, fraction_bits;
	bool no_infinity; /* and only the last code is a NaN */
};

static const struct format format_f64 = { 11, 52 }, format_f32 = { 8, 23 }, format_f16 = { 5, 10 },
			   format_bf16 = { 8, 7 }, format_e5m2 = { 5, 2 },
			   format_e4m3 = { 4, 3, true };

enum rounding {
	ROUND_RN, /* to nearest, with ties to even */
	ROUND_RM, /* toward negative infinity */
	ROUND_RP, /* toward positive infinity */
};

/* If finite, its magnitude is digits * 2^exponent. */
struct number {
	bool negative, infinite, nan;
	int exponent;
	uint64_t digits;
};

static inline uint64_t low_bits(int count)
{
	return (1ULL << count) - 1;
}

static inline int sign_bit(struct format f)
{
	return f.exponent_bits + f.fraction_bits;
}

/* The exponent of the smallest subnormal. */
static inline int least_exponent(struct format f)
{
	return 2 - (1 << (f.exponent_bits - 1)) - f.fraction_bits;
}

static inline uint64_t max_norm(struct format f)
{
	return low_bits(sign_bit(f)) - (f.no_infinity ? 1 : 1ULL << f.fraction_bits);
}

/* Kernels run one at a time, under the driver's lock. */
static inline uint64_t arbitrary_nan(struct format f)
{
	static uint64_t state;
	uint64_t payload;

	state = state * 6364136223846793005ULL + 1442695040888963407ULL;
	payload = state >> 11 & low_bits(f.fraction_bits);
	return state >> 63 << sign_bit(f) | (max_norm(f) + 1) | (payload ? payload : 1);
}

static inline struct number from_unsigned(uint64_t value)
{
	return (struct number){ .digits = value };
}

static inline struct number from_signed(int64_t value)
{
	return (struct number){ .negative = value < 0,
				.digits = value < 0 ? -(uint64_t)value : (uint64_t)value };
}

/* Bits above the format's are ignored. */
static inline struct number from_float(uint64_t bits, struct format f)
{
	const uint64_t code = bits & low_bits(sign_bit(f));
	const int field = code >> f.fraction_bits;
	struct number n = { .negative = (bits >> sign_bit(f) & 1) != 0 };

	n.infinite = !f.no_infinity && code == max_norm(f) + 1;
	n.nan = !n.infinite && code > max_norm(f);
	n.exponent = least_exponent(f) + (field ? field - 1 : 0);
	n.digits = (code & low_bits(f.fraction_bits)) | (uint64_t)(field != 0) << f.fraction_bits;
	return n;
}

/* The magnitude as a whole number of 2^@exponent. */
static inline uint64_t quantize(struct number n, int exponent, enum rounding rounding)
{
	const int lost = exponent - n.exponent;
	unsigned __int128 unit, whole, rest;

	if (lost <= 0)
		return n.digits << -lost;
	unit = (unsigned __int128)1 << (lost < 100 ? lost : 100);
	whole = n.digits / unit;
	rest = n.digits % unit;
	if (rounding == ROUND_RN)
		return whole + (2 * rest > unit || (2 * rest == unit && whole % 2));
	return whole + (rest && n.negative == (rounding == ROUND_RM));
}

/* Overflow is that of ROUND_RN. translate.py takes the other modes only where there is none. */
static __attribute__((noinline)) uint64_t to_float(struct number n, struct format f,
						   enum rounding rounding, bool satfinite)
{
	uint64_t code = n.infinite ? UINT64_MAX : 0;

	if (n.nan)
		return arbitrary_nan(f);
	if (!n.infinite && n.digits) {
		int exponent = n.exponent + 63 - __builtin_clzll(n.digits) - f.fraction_bits;

		if (exponent < least_exponent(f))
			exponent = least_exponent(f);
		code = ((uint64_t)(exponent - least_exponent(f)) << f.fraction_bits) +
		       quantize(n, exponent, rounding);
	}
	if (code > max_norm(f))
		code = max_norm(f) + !satfinite;
	return (uint64_t)n.negative << sign_bit(f) | code;
}

/* Not inlined, since a kernel has thousands. */
static __attribute__((noinline)) uint64_t convert(uint64_t bits, const struct format *from,
						  const struct format *to, bool satfinite)
{
	return to_float(from_float(bits, *from), *to, ROUND_RN, satfinite);
}

/* Arithmetic and comparisons of F32 are the host's, which are IEEE 754's as well. */
static inline float as_float(uint32_t bits)
{
	float value;

	memcpy(&value, &bits, sizeof(value));
	return value;
}

static inline uint32_t float_result(float value)
{
	uint32_t bits;

	memcpy(&bits, &value, sizeof(bits));
	return __builtin_isnan(value) ? arbitrary_nan(format_f32) : bits;
}

#endif /* PTX_CVT_H */
