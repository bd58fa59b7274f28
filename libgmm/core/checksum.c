// SPDX-License-Identifier: MIT
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "core/checksum.h"

uint64_t checksum(const void *bytes, size_t size)
{
#ifdef __x86_64__
	if (__builtin_cpu_supports("avx2"))
		return checksum_avx2(bytes, size);
#endif
	return XXH3_64bits(bytes, size);
}

void checksum_print(char text[SUM_DIGITS], uint64_t sum)
{
	for (int i = SUM_DIGITS; i--; sum >>= 4)
		text[i] = "0123456789abcdef"[sum & 15];
}
