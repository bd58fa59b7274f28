// SPDX-License-Identifier: MIT
/* xxHash picks its instructions when it is compiled, so this file is compiled for AVX2. */
#ifdef __x86_64__
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "core/checksum.h"

uint64_t checksum_avx2(const void *bytes, size_t size)
{
	return XXH3_64bits(bytes, size);
}
#endif
