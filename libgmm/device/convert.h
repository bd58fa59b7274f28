/* SPDX-License-Identifier: MIT */
/*
 * What the built-in operations do to one element, for both backends. It is all
 * integer arithmetic, so no floating-point mode can change a result.
 */
#ifndef DEVICE_CONVERT_H
#define DEVICE_CONVERT_H

#include <libgmm/kernel.h>
#include <libgmm/tensor.h>

#define BF16_INFINITY 0x7f80
#define BF16_QUIET 0x0040

GMM_INLINE uint16_t bf16_from_f32(uint32_t bits)
{
	if ((bits & 0x7fffffff) > 0x7f800000)
		return bits >> 16 | BF16_QUIET;
	return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/*
 * From any binary format, rounding once. Where there is no infinity (@finite),
 * the top exponent is an ordinary one but for a single NaN.
 */
GMM_INLINE uint16_t bf16_from_any(uint64_t bits, int exp_bits, int frac_bits, int finite)
{
	const uint64_t one = (uint64_t)1 << frac_bits;
	const int top = (1 << exp_bits) - 1;
	uint16_t sign = bits >> (exp_bits + frac_bits) << 15;
	uint64_t frac = bits & (one - 1);
	int exp = bits >> frac_bits & top, shift;

	if (exp == top && (!finite || frac == one - 1))
		return sign | BF16_INFINITY | (frac ? BF16_QUIET : 0);
	if (!exp && !frac)
		return sign;
	if (exp)
		frac |= one;
	else
		for (exp = 1; frac < one; exp--)
			frac <<= 1;

	/* The leading 1 goes to bit 52, and 7 bits stay behind it: fewer in a subnormal. */
	frac <<= 52 - frac_bits;
	exp += 127 - top / 2;
	if (exp >= 255)
		return sign | BF16_INFINITY;
	shift = 45 + (exp < 1 ? 1 - exp : 0);
	if (shift > 53)
		return sign;
	frac = (frac + ((uint64_t)1 << (shift - 1)) - 1 + (frac >> shift & 1)) >> shift;

	/* The leading 1, and any carry from rounding, add themselves to the exponent. */
	return sign | (((exp < 1 ? 0 : exp - 1) << 7) + frac);
}

GMM_INLINE int casts_to_bf16(uint32_t from)
{
	return from == GMM_F64 || from == GMM_F32 || from == GMM_F16 || from == GMM_BF16 ||
	       from == GMM_F8_E4M3 || from == GMM_F8_E5M2;
}

GMM_INLINE uint16_t bf16_from_element(const void *src, uint64_t i, uint32_t from)
{
	switch (from) {
	case GMM_F64:
		return bf16_from_any(((const uint64_t *)src)[i], 11, 52, 0);
	case GMM_F32:
		return bf16_from_f32(((const uint32_t *)src)[i]);
	case GMM_F16:
		return bf16_from_any(((const uint16_t *)src)[i], 5, 10, 0);
	case GMM_F8_E4M3:
		return bf16_from_any(((const uint8_t *)src)[i], 4, 3, 1);
	case GMM_F8_E5M2:
		return bf16_from_any(((const uint8_t *)src)[i], 5, 2, 0);
	default:
		return ((const uint16_t *)src)[i];
	}
}

GMM_INLINE void store_element(void *dst, uint64_t i, uint64_t element, uint32_t width)
{
	switch (width) {
	case 1:
		((uint8_t *)dst)[i] = element;
		break;
	case 2:
		((uint16_t *)dst)[i] = element;
		break;
	case 4:
		((uint32_t *)dst)[i] = element;
		break;
	default:
		((uint64_t *)dst)[i] = element;
	}
}

#endif /* DEVICE_CONVERT_H */
