// SPDX-License-Identifier: MIT
/* Casts in portable C, for any CPU and any number of elements. */
#include "device/convert.h"
#include "device/host/cast.h"

ELEMENT_INLINE void decode_all(uint32_t *f32, const void *src, size_t count, uint32_t from,
			       bool odd)
{
	for (size_t i = 0; i < count; i++)
		f32[i] = decode_element(load_element(src, i, element_width(from)), from, odd);
}

static void portable_decode(void *f32, const void *src, size_t count, uint32_t from, uint32_t flags)
{
	switch (from) {
#define CASE(dtype) \
	case dtype: \
		return decode_all(f32, src, count, dtype, flags & ISA_ODD);
		DECODED_DTYPES(CASE)
#undef CASE
	}
}

ELEMENT_INLINE void encode_all(void *dst, const uint32_t *f32, size_t count, uint32_t to,
			       bool saturate)
{
	for (size_t i = 0; i < count; i++)
		store_element(dst, i, encode_element(f32[i], to, saturate), element_width(to));
}

static void portable_encode(void *dst, const void *f32, size_t count, uint32_t to, uint32_t flags)
{
	switch (to) {
#define CASE(dtype) \
	case dtype: \
		return encode_all(dst, f32, count, dtype, flags & ISA_SATURATE);
		ENCODED_DTYPES(CASE)
#undef CASE
	}
}

ELEMENT_INLINE void widen_all(uint64_t *dst, const void *src, size_t count, uint32_t from)
{
	for (size_t i = 0; i < count; i++)
		dst[i] = float_from_integer(load_element(src, i, element_width(from)), from,
					    GMM_F64, false);
}

void host_integers_to_f64(void *dst, const void *src, size_t count, uint32_t from)
{
	switch (from) {
#define CASE(dtype) \
	case dtype: \
		return widen_all(dst, src, count, dtype);
		LARGE_INTEGER_DTYPES(CASE)
#undef CASE
	}
}

const struct cast_isa host_portable_isa = {
	.name = "portable",
	.decode = portable_decode,
	.encode = portable_encode,
};

#if !defined(__x86_64__) && !defined(__AARCH64EL__)
const struct cast_isa *host_best_isa(void)
{
	return &host_portable_isa;
}
#endif
