// SPDX-License-Identifier: MIT
#include <endian.h>
#include <string.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <libgmm.h>

#include "checkpoint/safetensors/format.h"

#ifdef __x86_64__
uint64_t checksum_avx2(const void *bytes, size_t size);
#endif

uint64_t checksum(const void *bytes, size_t size)
{
#ifdef __x86_64__
	if (__builtin_cpu_supports("avx2"))
		return checksum_avx2(bytes, size);
#endif
	return XXH3_64bits(bytes, size);
}

uint64_t layout_add(uint64_t digest, const char *name, uint32_t dtype, uint32_t ndim,
		    const int64_t *shape)
{
	const char *type = gmm_dtype_name(dtype);

	digest = XXH3_64bits_withSeed(name, strlen(name), digest);
	digest = XXH3_64bits_withSeed(type, strlen(type), digest);
	for (uint32_t i = 0; i < ndim; i++)
		digest = XXH3_64bits_withSeed(&(uint64_t){ htole64(shape[i]) }, 8, digest);
	return digest;
}

void sum_print(char text[SUM_DIGITS], uint64_t sum)
{
	for (int i = SUM_DIGITS; i--; sum >>= 4)
		text[i] = "0123456789abcdef"[sum & 15];
}

void header_sum_print(char text[HEADER_SUM_SIZE], uint64_t sum)
{
	for (int i = HEADER_SUM_SIZE; i--; sum >>= 1)
		text[i] = sum & 1 ? '\t' : ' ';
}
