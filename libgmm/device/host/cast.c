// SPDX-License-Identifier: MIT
#include "device/convert.h"
#include "device/host/host.h"

#ifdef __x86_64__
#include <immintrin.h>

#define __avx2 __attribute__((target("avx2")))

/* bf16_from_f32() in eight lanes. */
static __avx2 __m256i round_avx2(const uint32_t *src)
{
	__m256i bits = _mm256_loadu_si256((const __m256i *)src);
	__m256i high = _mm256_srli_epi32(bits, 16);
	__m256i bias = _mm256_add_epi32(_mm256_and_si256(high, _mm256_set1_epi32(1)),
					_mm256_set1_epi32(0x7fff));
	__m256i nan = _mm256_cmpgt_epi32(_mm256_and_si256(bits, _mm256_set1_epi32(0x7fffffff)),
					 _mm256_set1_epi32(0x7f800000));

	return _mm256_blendv_epi8(_mm256_srli_epi32(_mm256_add_epi32(bits, bias), 16),
				  _mm256_or_si256(high, _mm256_set1_epi32(BF16_QUIET)), nan);
}

static __avx2 uint64_t f32_avx2(uint16_t *dst, const uint32_t *src, uint64_t at, uint64_t end)
{
	for (; end - at >= 16; at += 16) {
		__m256i packed =
			_mm256_packus_epi32(round_avx2(src + at), round_avx2(src + at + 8));

		/* Packing interleaves the two 128-bit halves. */
		_mm256_storeu_si256((__m256i *)(dst + at), _mm256_permute4x64_epi64(packed, 0xd8));
	}
	return at;
}

/* Returns the first element that it has left to the portable loop. */
static uint64_t f32_vector(uint16_t *dst, const uint32_t *src, uint64_t begin, uint64_t end)
{
	return __builtin_cpu_supports("avx2") ? f32_avx2(dst, src, begin, end) : begin;
}

const char *host_vector_unit(void)
{
	return __builtin_cpu_supports("avx2") ? "AVX2" : "portable";
}

#else

static uint64_t f32_vector(uint16_t *dst, const uint32_t *src, uint64_t begin, uint64_t end)
{
	return begin;
}

const char *host_vector_unit(void)
{
	return "portable";
}

#endif

void host_cast_bf16(uint16_t *dst, const void *src, uint32_t from, uint64_t begin, uint64_t end)
{
	if (from == GMM_F32)
		begin = f32_vector(dst, src, begin, end);
	for (uint64_t i = begin; i < end; i++)
		dst[i] = bf16_from_element(src, i, from);
}
