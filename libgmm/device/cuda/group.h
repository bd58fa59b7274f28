/* SPDX-License-Identifier: MIT */
/*
 * What one GPU thread does to a group of elements. Every loop here is unrolled,
 * so that the group stays in registers.
 */
#ifndef DEVICE_CUDA_GROUP_H
#define DEVICE_CUDA_GROUP_H

#include "device/convert.h"
#include "device/cuda/kernels.h"

#ifdef __CUDA_ARCH__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#else
#define UNROLLED
#define ROLLED
#endif

#define for_each_in_group(i) \
	UNROLLED             \
	for (uint32_t i = 0; (i) < CAST_GROUP; (i)++)

/* One side of a group in memory. */
struct side {
	char *at;
	uint64_t stride;
	uint32_t count;
};

/* A load or a store of either is one instruction. */
struct __attribute__((aligned(8), may_alias)) words2 {
	uint32_t at[2];
};

struct __attribute__((aligned(16), may_alias)) words4 {
	uint32_t at[4];
};

ELEMENT_INLINE bool is_wide(struct side side, uint32_t width)
{
	return side.count == CAST_GROUP && side.stride == 1 &&
	       !((uintptr_t)side.at % (width == 1 ? 8 : 16));
}

ELEMENT_INLINE void load_group(uint64_t *group, struct side src, uint32_t width)
{
	uint32_t words[2 * CAST_GROUP];

	if (!is_wide(src, width)) {
		for_each_in_group(i)
			group[i] = i < src.count ? load_element(src.at, i * src.stride, width) : 0;
		return;
	}

	if (width == 1) {
		const struct words2 w = *(const struct words2 *)src.at;

		words[0] = w.at[0];
		words[1] = w.at[1];
	}
	UNROLLED
	for (uint32_t i = 0; i < width / 2; i++) {
		const struct words4 w = ((const struct words4 *)src.at)[i];

		words[4 * i] = w.at[0];
		words[4 * i + 1] = w.at[1];
		words[4 * i + 2] = w.at[2];
		words[4 * i + 3] = w.at[3];
	}
	for_each_in_group(i) {
		if (width == 8)
			group[i] = (uint64_t)words[2 * i + 1] << 32 | words[2 * i];
		else
			group[i] =
				words[i * width / 4] >> i * width % 4 * 8 & ~0U >> (32 - 8 * width);
	}
}

ELEMENT_INLINE void store_group(struct side dst, const uint64_t *group, uint32_t width)
{
	uint32_t words[2 * CAST_GROUP] = {};

	if (!is_wide(dst, width)) {
		for_each_in_group(i)
			if (i < dst.count)
				store_element(dst.at, i * dst.stride, group[i], width);
		return;
	}

	for_each_in_group(i) {
		words[i * width / 4] |= (uint32_t)group[i] << i * width % 4 * 8;
		if (width == 8)
			words[2 * i + 1] = group[i] >> 32;
	}
	if (width == 1) {
		const struct words2 w = { { words[0], words[1] } };

		*(struct words2 *)dst.at = w;
	}
	UNROLLED
	for (uint32_t i = 0; i < width / 2; i++) {
		const struct words4 w = { { words[4 * i], words[4 * i + 1], words[4 * i + 2],
					    words[4 * i + 3] } };

		((struct words4 *)dst.at)[i] = w;
	}
}

ELEMENT_INLINE void convert_group(uint64_t *group, uint32_t to, uint32_t from, bool saturate)
{
	const bool odd = element_width(to) < 4;

	if (to == GMM_F64 && is_large_integer(from)) {
#define CASE(dtype)                  \
	if (from == (dtype))         \
		for_each_in_group(i) \
			group[i] = float_from_integer(group[i], dtype, GMM_F64, false);
		LARGE_INTEGER_DTYPES(CASE)
#undef CASE
		return;
	}

	switch (from) {
#define CASE(dtype)                                                      \
	case dtype:                                                      \
		for_each_in_group(i)                                     \
			group[i] = decode_element(group[i], dtype, odd); \
		break;
		DECODED_DTYPES(CASE)
#undef CASE
	}

	switch (to) {
#define CASE(dtype)                                                           \
	case dtype:                                                           \
		for_each_in_group(i)                                          \
			group[i] = encode_element(group[i], dtype, saturate); \
		break;
		ENCODED_DTYPES(CASE)
#undef CASE
	}
}

ELEMENT_INLINE void cast_group(const struct cast_entry *entry, struct side dst, struct side src)
{
	uint64_t group[CAST_GROUP];

	with_constant_width(element_width(entry->from), load_group, group, src);
	if (entry->to != entry->from)
		convert_group(group, entry->to, entry->from, entry->flags & CAST_SATURATE);
	with_constant_width(element_width(entry->to), store_group, dst, group);
}

#endif /* DEVICE_CUDA_GROUP_H */
