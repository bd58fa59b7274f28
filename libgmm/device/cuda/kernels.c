// SPDX-License-Identifier: MIT
/* The built-in kernels: casts, fills, puts and scans. nvcc compiles this into kernels_image. */
#include "device/cuda/cvt.h"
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

#define for_each_pair_in_group(i) \
	UNROLLED                  \
	for (uint32_t i = 0; (i) < CAST_GROUP; (i) += 2)

/* A group's source or destination in memory. */
struct group_ref {
	char *at;
	uint64_t stride;
	uint32_t count;
};

typedef uint32_t __attribute__((may_alias)) word;

/* A load or a store of a words2 or a words4 is one instruction. */
struct __attribute__((aligned(8), may_alias)) words2 {
	uint32_t at[2];
};

struct __attribute__((aligned(16), may_alias)) words4 {
	uint32_t at[4];
};

/* Loads @size bytes, which is 4, 8 or a multiple of 16, in the widest accesses possible. */
ELEMENT_INLINE void load_words(uint32_t *words, const char *src, uint32_t size)
{
	if (size == 4)
		words[0] = *(const word *)src;
	if (size == 8) {
		const struct words2 w = *(const struct words2 *)src;

		words[0] = w.at[0];
		words[1] = w.at[1];
	}
	UNROLLED
	for (uint32_t i = 0; i < size / 16; i++) {
		const struct words4 w = ((const struct words4 *)src)[i];

		words[4 * i] = w.at[0];
		words[4 * i + 1] = w.at[1];
		words[4 * i + 2] = w.at[2];
		words[4 * i + 3] = w.at[3];
	}
}

ELEMENT_INLINE void store_words(char *dst, const uint32_t *words, uint32_t size)
{
	if (size == 4)
		*(word *)dst = words[0];
	if (size == 8) {
		const struct words2 w = { { words[0], words[1] } };

		*(struct words2 *)dst = w;
	}
	UNROLLED
	for (uint32_t i = 0; i < size / 16; i++) {
		const struct words4 w = { { words[4 * i], words[4 * i + 1], words[4 * i + 2],
					    words[4 * i + 3] } };

		((struct words4 *)dst)[i] = w;
	}
}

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

	load_words(words, src.at, CAST_GROUP * width);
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
	store_words(dst.at, words, CAST_GROUP * width);
}

ELEMENT_INLINE void decode_group(uint32_t *f32, const uint64_t *group, uint32_t from, bool odd)
{
#define CASE(dtype)                                        \
	if (from == (dtype))                               \
		for_each_pair_in_group(i) cvt_decode_pair( \
			&f32[i], group[i] | group[i + 1] << 8 * element_width(dtype), dtype);
	NARROW_DTYPES(CASE)
#undef CASE

#define CASE(dtype)                  \
	if (from == (dtype))         \
		for_each_in_group(i) \
			f32[i] = cvt_decode(group[i], dtype, odd);
	CASE(GMM_F64)
	SMALL_INTEGER_DTYPES(CASE)
	LARGE_INTEGER_DTYPES(CASE)
#undef CASE
}

ELEMENT_INLINE void encode_narrow_group(uint64_t *group, const uint32_t *f32, uint32_t to)
{
	const uint32_t bits = 8 * element_width(to);

	for_each_pair_in_group(i)
	{
		const uint32_t pair = cvt_encode_pair(&f32[i], to);

		group[i] = pair & ((1U << bits) - 1);
		group[i + 1] = pair >> bits;
	}
}

ELEMENT_INLINE void encode_group(uint64_t *group, const uint32_t *f32, uint32_t to)
{
	switch (to) {
#define CASE(dtype)                                     \
	case dtype:                                     \
		encode_narrow_group(group, f32, dtype); \
		break;
		NARROW_DTYPES(CASE)
#undef CASE
	case GMM_F64:
		for_each_in_group(i)
			group[i] = cvt_f64_from_f32(f32[i]);
		break;
	default:
		for_each_in_group(i)
			group[i] = f32[i];
	}
}

/* Returns true if the group needs fix_up(). */
ELEMENT_INLINE bool convert_group(uint64_t *group, uint32_t to, uint32_t from, bool saturate)
{
	const uint32_t limit = cvt_limit(to, from, saturate);
	uint32_t f32[CAST_GROUP];
	bool exceeds = false;

	if (to == GMM_F64 && is_large_integer(from)) {
#define CASE(dtype)                  \
	if (from == (dtype))         \
		for_each_in_group(i) \
			group[i] = cvt_f64_from_integer(group[i], dtype);
		LARGE_INTEGER_DTYPES(CASE)
#undef CASE
		return false;
	}

	for_each_in_group(i)
		f32[i] = group[i];
	if (from != GMM_F32)
		decode_group(f32, group, from, element_width(to) < 4);
	for_each_in_group(i)
		exceeds |= cvt_exceeds(f32[i], limit);
	encode_group(group, f32, to);
	return exceeds;
}

/*
 * Overwrites the results that cvt.h leaves invalid: those of NaNs, and of overflows of an 8-bit
 * float. They are rare, so this is small and not fast. A source never overlaps its destination.
 */
ELEMENT_INLINE void fix_up(const struct cast_desc *desc, struct group_ref dst, struct group_ref src)
{
	const uint32_t to = desc->to, from = desc->from;
	const bool saturate = desc->flags & CAST_SATURATE;

	ROLLED
	for (uint32_t i = 0; i < src.count; i++) {
		uint64_t bits = load_element(src.at, i * src.stride, element_width(from));

		if (from != GMM_F32)
			bits = decode_element(bits, from, element_width(to) < 4);
		if (!cvt_exceeds(bits, cvt_limit(to, from, saturate)))
			continue;
		if (to != GMM_F32)
			bits = encode_element(bits, to, saturate);
		store_element(dst.at, i * dst.stride, bits, element_width(to));
	}
}

ELEMENT_INLINE void cast_group(const struct cast_desc *desc, struct group_ref dst,
			       struct group_ref src)
{
	uint64_t group[CAST_GROUP];
	bool exceeds = false;

	with_constant_width(element_width(desc->from), load_group, group, src);
	if (desc->to != desc->from)
		exceeds = convert_group(group, desc->to, desc->from, desc->flags & CAST_SATURATE);
	with_constant_width(element_width(desc->to), store_group, dst, group);
	if (exceeds)
		fix_up(desc, dst, src);
}

/*
 * A *tile* is a warp's share of a dense cast. The common pairs of dtypes have code of their own for
 * a whole one. It is cut into *vectors* of 16 bytes on the wider side, which go to the threads in
 * turn, so each access of the warp is contiguous. A thread issues all of its loads before it uses
 * any, which keeps enough in flight to cover the memory's latency.
 */
#define THREAD_ELEMENTS (CAST_GROUP * CAST_ITERATIONS)
#define TILE_ELEMENTS (CAST_WARP * THREAD_ELEMENTS)

ELEMENT_INLINE uint32_t vector_elements(uint32_t to, uint32_t from)
{
	return to == GMM_F32 || from == GMM_F32 ? 4 : 8;
}

/* Converts elements @i and @i + 1 of a vector. Returns true if they need fix_up(). */
ELEMENT_INLINE bool convert_pair(uint32_t *out, const uint32_t *in, uint32_t i, uint32_t to,
				 uint32_t from, uint32_t limit)
{
	const uint32_t out_at = i * element_width(to), in_at = i * element_width(from);
	uint32_t f32[2];

	if (from == GMM_F32) {
		f32[0] = in[i];
		f32[1] = in[i + 1];
	} else {
		cvt_decode_pair(f32, in[in_at / 4] >> in_at % 4 * 8, from);
	}
	if (to == GMM_F32) {
		out[i] = f32[0];
		out[i + 1] = f32[1];
	} else {
		out[out_at / 4] |= cvt_encode_pair(f32, to) << out_at % 4 * 8;
	}
	return (int)cvt_exceeds(f32[0], limit) | (int)cvt_exceeds(f32[1], limit);
}

/* @dst and @src are the thread's first vector. Returns a bit for each one that needs fix_up(). */
ELEMENT_INLINE uint32_t cast_vectors(char *dst, const char *src, uint32_t to, uint32_t from,
				     bool saturate)
{
	const uint32_t count = vector_elements(to, from), limit = cvt_limit(to, from, saturate);
	const uint32_t dst_size = count * element_width(to), src_size = count * element_width(from);
	uint32_t in[THREAD_ELEMENTS / 4][4], unfinished = 0;

	UNROLLED
	for (uint32_t v = 0; v < THREAD_ELEMENTS / count; v++)
		load_words(in[v], src + v * CAST_WARP * src_size, src_size);
	UNROLLED
	for (uint32_t v = 0; v < THREAD_ELEMENTS / count; v++) {
		uint32_t out[4] = {};
		bool exceeds = false;

		UNROLLED
		for (uint32_t i = 0; i < count; i += 2)
			exceeds |= convert_pair(out, in[v], i, to, from, limit);
		store_words(dst + v * CAST_WARP * dst_size, out, dst_size);
		if (exceeds)
			unfinished |= 1U << v;
	}
	return unfinished;
}

/* These two return -1 if the pair of dtypes has no code of its own. */
ELEMENT_INLINE int cast_vectors_from(char *dst, const char *src, uint32_t to, uint32_t from,
				     bool saturate)
{
#define CASE(dtype)                                                                             \
	if (to == (dtype) && from != (dtype) && element_width(dtype) + element_width(from) > 2) \
		return cast_vectors(dst, src, dtype, from, saturate);
	CASE(GMM_F32)
	NARROW_DTYPES(CASE)
#undef CASE
	return -1;
}

ELEMENT_INLINE int cast_any_vectors(const struct cast_desc *desc, char *dst, const char *src)
{
#define CASE(dtype)                \
	if (desc->from == (dtype)) \
		return cast_vectors_from(dst, src, desc->to, dtype, desc->flags & CAST_SATURATE);
	CASE(GMM_F32)
	NARROW_DTYPES(CASE)
#undef CASE
	return -1;
}

/* Casts @lane's part of the tile from element @start, or returns false for the whole warp. */
ELEMENT_INLINE bool cast_tile(const struct cast_desc *desc, uint64_t start, uint32_t lane)
{
	const uint32_t count = vector_elements(desc->to, desc->from);
	const uint32_t dst_width = element_width(desc->to), src_width = element_width(desc->from);
	const uint64_t first = start + lane * count;
	struct group_ref dst = { desc->dst + first * dst_width, 1, count };
	struct group_ref src = { (char *)desc->src + first * src_width, 1, count };
	int unfinished;

	if (desc->ndim || start + TILE_ELEMENTS > desc->length ||
	    (uintptr_t)dst.at & (count * dst_width - 1) ||
	    (uintptr_t)src.at & (count * src_width - 1))
		return false;
	unfinished = cast_any_vectors(desc, dst.at, src.at);

	ROLLED
	for (; unfinished > 0; unfinished >>= 1) {
		if (unfinished & 1)
			fix_up(desc, dst, src);
		dst.at += CAST_WARP * count * dst_width;
		src.at += CAST_WARP * count * src_width;
	}
	return !unfinished;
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

	if (cast_tile(&desc, first * CAST_GROUP, lane))
		return;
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

GMM_KERNEL(gmm_scan_tiles, struct scan_args, args, i)
{
	uint64_t total = 0;

	if (args->kind != SCAN_TOTAL) {
		args->lanes[i] = scan_lane(args->kind, args->tiles[i / SCAN_LANES], i % SCAN_LANES,
					   SCAN_LANES);
		return;
	}
	ROLLED
	for (uint32_t lane = 0; lane < SCAN_LANES; lane++)
		total += args->lanes[i * SCAN_LANES + lane];
	args->totals[i] = total;
}
