// SPDX-License-Identifier: MIT
/* The built-in kernels: casts, fills and puts. nvcc compiles this file into kernels_image. */
#include "device/convert.h"
#include "device/cuda/kernels.h"

#ifdef __CUDA_ARCH__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#else
#define UNROLLED
#define ROLLED
#endif

/* A thread loads, converts and stores a group. These loops are unrolled to keep it in registers. */
#define for_each_in_group(i) \
	UNROLLED             \
	for (uint32_t i = 0; (i) < CAST_GROUP; (i)++)

/* A group's source or destination in memory. */
struct group_ref {
	char *at;
	uint64_t stride;
	uint32_t count;
};

/* A load or a store of a words2 or a words4 is one instruction. */
struct __attribute__((aligned(8), may_alias)) words2 {
	uint32_t at[2];
};

struct __attribute__((aligned(16), may_alias)) words4 {
	uint32_t at[4];
};

ELEMENT_INLINE bool is_vectorizable(struct group_ref ref, uint32_t width)
{
	return ref.count == CAST_GROUP && ref.stride == 1 &&
	       !((uintptr_t)ref.at % (width == 1 ? 8 : 16));
}

ELEMENT_INLINE void load_group(uint64_t *group, struct group_ref src, uint32_t width)
{
	uint32_t words[2 * CAST_GROUP];

	if (!is_vectorizable(src, width)) {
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

ELEMENT_INLINE void store_group(struct group_ref dst, const uint64_t *group, uint32_t width)
{
	uint32_t words[2 * CAST_GROUP] = {};

	if (!is_vectorizable(dst, width)) {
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

ELEMENT_INLINE void cast_group(const struct cast_desc *desc, struct group_ref dst,
			       struct group_ref src)
{
	uint64_t group[CAST_GROUP];

	with_constant_width(element_width(desc->from), load_group, group, src);
	if (desc->to != desc->from)
		convert_group(group, desc->to, desc->from, desc->flags & CAST_SATURATE);
	with_constant_width(element_width(desc->to), store_group, dst, group);
}

ELEMENT_INLINE struct cast_desc find_desc(const union cast_slot *table, uint32_t nr, uint64_t index)
{
	uint32_t low = 0;

	while (nr > 1) {
		uint32_t half = nr / 2;

		if (table[low + half].desc.first <= index)
			low += half;
		nr -= half;
	}
	return table[low].desc;
}

/* Returns false if the cast has no such group. */
ELEMENT_INLINE bool find_group(const union cast_slot *table, const struct cast_desc *desc,
			       uint64_t group, struct group_ref *dst, struct group_ref *src)
{
	const uint32_t row = desc->flags & CAST_ROW_SECOND ? 1 : 0;
	uint64_t column = desc->ndim ? 0 : group * CAST_GROUP, dst_at = column, src_at = column;

	dst->stride = src->stride = 1;
	ROLLED
	for (uint32_t d = 0; d < desc->ndim; d++) {
		const struct cast_dim dim = table[desc->dims + d].dim;
		uint64_t at = group % dim.size;

		group /= dim.size;
		if (d == row) {
			at *= CAST_GROUP;
			column = at;
			dst->stride = dim.dst_stride;
			src->stride = dim.src_stride;
		}
		dst_at += at * dim.dst_stride;
		src_at += at * dim.src_stride;
	}
	if (desc->ndim ? group != 0 : column >= desc->length)
		return false;

	dst->at = desc->dst + dst_at * element_width(desc->to);
	src->at = (char *)desc->src + src_at * element_width(desc->from);
	dst->count = desc->length - column < CAST_GROUP ? desc->length - column : CAST_GROUP;
	src->count = dst->count;
	return true;
}

ELEMENT_INLINE void cast_index(const union cast_slot *table, uint32_t nr, uint64_t index)
{
	const struct cast_desc desc = find_desc(table, nr, index);
	const uint64_t lane = index % CAST_WARP,
		       first = (index - lane - desc.first) * CAST_ITERATIONS;
	struct group_ref dst, src;

	ROLLED
	for (uint32_t i = 0; i < CAST_ITERATIONS; i++) {
		if (!find_group(table, &desc, first + i * CAST_WARP + lane, &dst, &src))
			return;
		cast_group(&desc, dst, src);
	}
}

GMM_KERNEL(gmm_cast_few, struct cast_few_args, args, i)
{
	cast_index(args->table, args->nr, i);
}

GMM_KERNEL(gmm_cast_many, struct cast_many_args, args, i)
{
	cast_index(args->table, args->nr, i);
}

GMM_KERNEL(gmm_fill_elements, struct fill_args, args, i)
{
	store_element(args->dst, i, args->element, args->width);
}

GMM_KERNEL(gmm_put_bytes, struct put_args, args, i)
{
	args->dst[i] = args->bytes[i];
}
