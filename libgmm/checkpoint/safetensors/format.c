// SPDX-License-Identifier: MIT
#include <endian.h>
#include <string.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <libgmm.h>

#include "checkpoint/safetensors/format.h"

uint64_t safetensors_layout_add(uint64_t digest, const char *name, uint32_t dtype, uint32_t ndim,
				const int64_t *shape)
{
	const char *type = gmm_dtype_name(dtype);

	digest = XXH3_64bits_withSeed(name, strlen(name), digest);
	digest = XXH3_64bits_withSeed(type, strlen(type), digest);
	for (uint32_t i = 0; i < ndim; i++)
		digest = XXH3_64bits_withSeed(&(uint64_t){ htole64(shape[i]) }, 8, digest);
	return digest;
}

void safetensors_print_header_sum(char text[HEADER_SUM_SIZE], uint64_t sum)
{
	for (int i = HEADER_SUM_SIZE; i--; sum >>= 1)
		text[i] = sum & 1 ? '\t' : ' ';
}
