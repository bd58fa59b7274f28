// SPDX-License-Identifier: MIT
/* Casts for x86-64 with AVX2 and F16C. */
#include "device/host/cast.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

#define VECTOR_BYTES 32
#define VECTOR_TARGET __attribute__((target("avx2,f16c")))
#include "device/host/cast_simd.h"

/* Round to nearest, keep subnormals, mask every exception. */
#define DEFAULT_MXCSR 0x1f80

VECTOR_INLINE vu32 load_small(const void *src, uint32_t width, bool is_signed)
{
	__m128i v = width == 1 ? _mm_loadl_epi64(src) : _mm_loadu_si128(src);

	if (width == 1)
		return (vu32)(is_signed ? _mm256_cvtepi8_epi32(v) : _mm256_cvtepu8_epi32(v));
	return (vu32)(is_signed ? _mm256_cvtepi16_epi32(v) : _mm256_cvtepu16_epi32(v));
}

VECTOR_INLINE vu32 load_f16(const void *src)
{
	return (vu32)_mm256_cvtph_ps(_mm_loadu_si128(src));
}

VECTOR_INLINE vu32 load_widened(const void *src)
{
	return (vu32)_mm256_cvtps_pd(_mm_loadu_ps(src));
}

VECTOR_INLINE void store(void *dst, vu32 v, bool stream)
{
	if (stream)
		_mm256_stream_si256(dst, (__m256i)v);
	else
		_mm256_storeu_si256(dst, (__m256i)v);
}

VECTOR_INLINE vu16 at_most(vu16 v, uint16_t limit)
{
	return (vu16)_mm256_min_epu16((__m256i)v, _mm256_set1_epi16(limit));
}

VECTOR_INLINE vu32 pack_f64_to_f32(vu64 a, vu64 b)
{
	return (vu32)_mm256_set_m128(_mm256_cvtpd_ps((__m256d)b), _mm256_cvtpd_ps((__m256d)a));
}

VECTOR_INLINE vu32 pack_f32_to_f16(vu32 a, vu32 b)
{
	return (vu32)_mm256_set_m128i(_mm256_cvtps_ph((__m256)b, _MM_FROUND_TO_NEAREST_INT),
				      _mm256_cvtps_ph((__m256)a, _MM_FROUND_TO_NEAREST_INT));
}

/* These instructions pack each 128-bit half separately, so a permutation restores the order. */
VECTOR_INLINE vu32 pack_to_16(vu32 a, vu32 b)
{
	return (vu32)_mm256_permute4x64_epi64(_mm256_packus_epi32((__m256i)a, (__m256i)b), 0xd8);
}

VECTOR_INLINE vu32 pack_to_8(vu16 a, vu16 b)
{
	return (vu32)_mm256_permute4x64_epi64(_mm256_packus_epi16((__m256i)a, (__m256i)b), 0xd8);
}

static uint64_t avx2_enter(void)
{
	uint64_t mode = _mm_getcsr();

	_mm_setcsr(DEFAULT_MXCSR);
	return mode;
}

static void avx2_leave(uint64_t mode)
{
	_mm_sfence();
	_mm_setcsr(mode);
}

static const struct cast_isa avx2_isa = {
	.name = "AVX2",
	.enter = avx2_enter,
	.leave = avx2_leave,
	.decode = vector_decode,
	.encode = vector_encode,
};

/* Not every compiler's __builtin_cpu_supports() knows F16C. */
static bool has_f16c(void)
{
	unsigned int eax, ebx, ecx, edx;

	return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C;
}

const struct cast_isa *host_best_isa(void)
{
	/* CPUID takes microseconds in a virtual machine. */
	static const struct cast_isa *_Atomic cached;
	const struct cast_isa *isa = load_relaxed(&cached);

	if (!isa) {
		__builtin_cpu_init();
		isa = __builtin_cpu_supports("avx2") && has_f16c() ? &avx2_isa : &host_portable_isa;
		store_relaxed(&cached, isa);
	}
	return isa;
}

#endif /* __x86_64__ */
