// SPDX-License-Identifier: GPL-2.0
/* Compares cvt.h with the host code that the CUDA headers give for the same instructions. */
#include <cmath>
#include <cstdio>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <random>

#include "cvt.h"

static unsigned long checks, failures;

template <typename To, typename From> static To bit_cast(From from)
{
	To to;

	static_assert(sizeof(to) == sizeof(from));
	memcpy(&to, &from, sizeof(to));
	return to;
}

static void expect(const char *instruction, uint64_t input, format to, uint64_t got, uint64_t want)
{
	checks++;
	if (got == want || (from_float(got, to).nan && from_float(want, to).nan))
		return;
	if (failures++ < 20)
		printf("%s of %#lx is %#lx, not %#lx\n", instruction, input, got, want);
}

static void narrow(const char *instruction, uint32_t bits, format to, uint64_t want)
{
	expect(instruction, bits, to, convert(bits, &format_f32, &to, sign_bit(to) == 7), want);
}

static void check_f32(uint32_t bits)
{
	const float x = as_float(bits);

	narrow("cvt.rn.f16.f32", bits, format_f16, __half_raw(__float2half_rn(x)).x);
	narrow("cvt.rn.bf16.f32", bits, format_bf16, __nv_bfloat16_raw(__float2bfloat16_rn(x)).x);
	narrow("cvt.rn.satfinite.e4m3x2.f32", bits, format_e4m3,
	       __nv_cvt_float_to_fp8(x, __NV_SATFINITE, __NV_E4M3));
	narrow("cvt.rn.satfinite.e5m2x2.f32", bits, format_e5m2,
	       __nv_cvt_float_to_fp8(x, __NV_SATFINITE, __NV_E5M2));
	expect("cvt.f64.f32", bits, format_f64, convert(bits, &format_f32, &format_f64, false),
	       bit_cast<uint64_t>((double)x));
}

static void check_16_bits(uint16_t bits)
{
	expect("cvt.f32.f16", bits, format_f32, convert(bits, &format_f16, &format_f32, false),
	       bit_cast<uint32_t>(__half2float(__half_raw{ bits })));
	expect("cvt.rn.f16x2.e4m3x2", bits, format_f16,
	       convert(bits, &format_e4m3, &format_f16, false),
	       __nv_cvt_fp8_to_halfraw(bits, __NV_E4M3).x);
}

/* These have no host code in the headers, and are IEEE 754's. */
template <typename Integer> static void check_integer(Integer value, number n)
{
	const float nearest = value;
	const long double exact = value;
	const float below = nearest > exact ? nextafterf(nearest, -INFINITY) : nearest;
	const float above = nearest < exact ? nextafterf(nearest, INFINITY) : nearest;

	expect("cvt.rn.f32", value, format_f32, to_float(n, format_f32, ROUND_RN, false),
	       bit_cast<uint32_t>(nearest));
	expect("cvt.rm.f32", value, format_f32, to_float(n, format_f32, ROUND_RM, false),
	       bit_cast<uint32_t>(below));
	expect("cvt.rp.f32", value, format_f32, to_float(n, format_f32, ROUND_RP, false),
	       bit_cast<uint32_t>(above));
	expect("cvt.rn.f64", value, format_f64, to_float(n, format_f64, ROUND_RN, false),
	       bit_cast<uint64_t>((double)value));
}

static void check_64_bits(uint64_t bits)
{
	expect("cvt.rn.f32.f64", bits, format_f32, convert(bits, &format_f64, &format_f32, false),
	       bit_cast<uint32_t>((float)bit_cast<double>(bits)));
	check_integer(bits, from_unsigned(bits));
	check_integer((int64_t)bits, from_signed(bits));
}

int main()
{
	std::mt19937_64 random;

	/* Every value and tie of a narrow type has 12 low zero bits. */
	for (uint32_t high = 0; high < 1U << 20; high++)
		for (int step = -1; step <= 1; step++)
			check_f32((high << 12) + step);
	for (uint32_t bits = 0; bits < 1U << 16; bits++)
		check_16_bits(bits);
	for (int i = 0; i < 1 << 18; i++) {
		const uint64_t tie = (random() | 1) << random() % 64;

		for (int step = -1; step <= 1; step++) {
			check_64_bits(tie + step);
			check_64_bits((tie >> i % 64) + step);
		}
	}
	printf("%lu of %lu conversions differ\n", failures, checks);
	return failures != 0;
}
