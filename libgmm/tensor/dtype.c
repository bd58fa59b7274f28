// SPDX-License-Identifier: MIT
#include <string.h>

#include "core/util.h"
#include "tensor/tensor.h"

#define DTYPE(name, bits) [GMM_##name] = { #name, bits }

static const struct {
	const char *name;
	uint32_t bits;
} dtypes[] = {
	DTYPE(BOOL, 8),	   DTYPE(F4, 4),	  DTYPE(F6_E2M3, 6),	 DTYPE(F6_E3M2, 6),
	DTYPE(U8, 8),	   DTYPE(I8, 8),	  DTYPE(F8_E5M2, 8),	 DTYPE(F8_E4M3, 8),
	DTYPE(F8_E8M0, 8), DTYPE(F8_E4M3FNUZ, 8), DTYPE(F8_E5M2FNUZ, 8), DTYPE(I16, 16),
	DTYPE(U16, 16),	   DTYPE(F16, 16),	  DTYPE(BF16, 16),	 DTYPE(I32, 32),
	DTYPE(U32, 32),	   DTYPE(F32, 32),	  DTYPE(C64, 64),	 DTYPE(F64, 64),
	DTYPE(I64, 64),	   DTYPE(U64, 64),
};

const char *gmm_dtype_name(uint32_t dtype)
{
	return dtype < ARRAY_SIZE(dtypes) ? dtypes[dtype].name : NULL;
}

uint32_t gmm_dtype_bits(uint32_t dtype)
{
	return dtype < ARRAY_SIZE(dtypes) ? dtypes[dtype].bits : 0;
}

uint32_t dtype_from_name(const char *name)
{
	for (uint32_t dtype = 1; dtype < ARRAY_SIZE(dtypes); dtype++)
		if (!strcmp(dtypes[dtype].name, name))
			return dtype;
	return 0;
}
