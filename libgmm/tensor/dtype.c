// SPDX-License-Identifier: MIT
#include <string.h>

#include "core/error.h"
#include "tensor/tensor.h"

#define DTYPE(name, bits, kind) [GMM_##name] = { #name, bits, KIND_##kind }

static const struct {
	const char *name;
	uint32_t bits;
	enum dtype_kind kind;
} dtypes[] = {
	DTYPE(BOOL, 8, BOOL),	      DTYPE(F4, 4, FLOAT),	    DTYPE(F6_E2M3, 6, FLOAT),
	DTYPE(F6_E3M2, 6, FLOAT),     DTYPE(U8, 8, UNSIGNED),	    DTYPE(I8, 8, SIGNED),
	DTYPE(F8_E5M2, 8, FLOAT),     DTYPE(F8_E4M3, 8, FLOAT),	    DTYPE(F8_E8M0, 8, FLOAT),
	DTYPE(F8_E4M3FNUZ, 8, FLOAT), DTYPE(F8_E5M2FNUZ, 8, FLOAT), DTYPE(I16, 16, SIGNED),
	DTYPE(U16, 16, UNSIGNED),     DTYPE(F16, 16, FLOAT),	    DTYPE(BF16, 16, FLOAT),
	DTYPE(I32, 32, SIGNED),	      DTYPE(U32, 32, UNSIGNED),	    DTYPE(F32, 32, FLOAT),
	DTYPE(C64, 64, COMPLEX),      DTYPE(F64, 64, FLOAT),	    DTYPE(I64, 64, SIGNED),
	DTYPE(U64, 64, UNSIGNED),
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

int dtype_check(uint32_t dtype)
{
	return gmm_dtype_bits(dtype) ? 0 : fail(-EINVAL, "%u is not a dtype", dtype);
}

enum dtype_kind dtype_kind(uint32_t dtype)
{
	return dtypes[dtype].kind;
}

bool dtype_is_eligible(uint32_t dtype)
{
	return dtype_kind(dtype) == KIND_FLOAT && dtype != GMM_F64;
}

bool dtype_is_cast_target(uint32_t dtype)
{
	return dtype == GMM_F64 || dtype == GMM_F32 || dtype == GMM_F16 || dtype == GMM_BF16 ||
	       dtype == GMM_F8_E4M3 || dtype == GMM_F8_E5M2;
}
