// SPDX-License-Identifier: MIT
/*
 * Overflow is detected in the output, while that is in the CPU's cache. The input is examined again
 * only where the output holds an infinity or a NaN.
 */
#include <string.h>

#include "device/convert.h"
#include "device/host/cast.h"
#include "load/checked_cast.h"
#include "tensor/ops.h"
#include "tensor/tensor.h"

/* Elements per step. Their output stays in the L1 cache until it is scanned. */
#define BLOCK 4096

typedef uint64_t words __attribute__((vector_size(16)));

/* Orders the dtypes by their largest finite value. All integers fit BF16. */
static int range_rank(uint32_t dtype)
{
	static const uint32_t rising[] = { GMM_F8_E4M3, GMM_F8_E5M2, GMM_F16, GMM_U64,
					   GMM_BF16,	GMM_F32,     GMM_F64 };
	int rank = ARRAY_SIZE(rising) - 1;

	while (rank && rising[rank] != (dtype_kind(dtype) == KIND_FLOAT ? dtype : GMM_U64))
		rank--;
	return rank;
}

bool checked_cast_may_overflow(uint32_t to, uint32_t from)
{
	return range_rank(to) < range_rank(from);
}

static uint64_t sign_bit(uint32_t dtype)
{
	return 1ULL << (8 * element_width(dtype) - 1);
}

/* Returns the bits of the smallest non-finite magnitude, which follow the largest value. */
static uint64_t overflow_bits(uint32_t dtype)
{
	if (dtype == GMM_F64)
		return F64_INFINITY;
	return dtype == GMM_F32 ? F32_INFINITY : narrow_of(dtype).overflow;
}

/* Adds an offset to each magnitude, so that a non-finite one carries into the sign bit. */
static bool all_finite(const char *data, size_t size, uint32_t dtype)
{
	const uint64_t sign = sign_bit(dtype), ones = UINT64_MAX / (2 * sign - 1);
	const uint64_t signs = ones * sign, add = ones * (sign - overflow_bits(dtype));
	words seen = {}, next, tail = {};
	size_t at = 0;

#pragma GCC unroll 4
	for (; at + sizeof(next) <= size; at += sizeof(next)) {
		memcpy(&next, data + at, sizeof(next));
		seen |= (next & ~signs) + add;
	}
	memcpy(&tail, data + at, size - at);
	seen |= (tail & ~signs) + add;
	return !((seen[0] | seen[1]) & signs);
}

/* A NaN stays a NaN, and an infinity stays one if @to has infinities. */
static bool is_carried_over(uint64_t bits, uint32_t to, uint32_t from)
{
	uint64_t magnitude = bits & ~sign_bit(from);

	if (dtype_kind(from) != KIND_FLOAT)
		return false;
	return magnitude > overflow_bits(from) ||
	       (magnitude == overflow_bits(from) && to != GMM_F8_E4M3);
}

static double value_of(uint64_t bits, uint32_t dtype)
{
	double value;

	if (dtype != GMM_F64)
		bits = f64_from_f32(dtype == GMM_F32 ? bits : decode_element(bits, dtype, false));
	memcpy(&value, &bits, sizeof(value));
	return value;
}

static int resolve_overflow(char *dst, uint32_t to, const char *src, const struct entry *entry,
			    size_t count, bool saturate)
{
	const uint64_t sign = sign_bit(to), largest = overflow_bits(to) - 1;

	for (size_t i = 0; i < count; i++) {
		uint64_t out = load_element(dst, i, element_width(to));
		uint64_t in = load_element(src, i, element_width(entry->dtype));

		if ((out & ~sign) <= largest || is_carried_over(in, to, entry->dtype))
			continue;
		if (!saturate)
			return fail(-ERANGE,
				    "tensor \"%s\" holds %g, which overflows %s, whose largest "
				    "value is %g; cast to a wider dtype, or saturate",
				    entry->name, value_of(in, entry->dtype), gmm_dtype_name(to),
				    value_of(largest, to));
		store_element(dst, i, (out & sign) | largest, element_width(to));
	}
	return 0;
}

static void cast_dense(char *dst, uint32_t to, const char *src, uint32_t from, size_t count)
{
	struct cast cast = { .dst = dst,
			     .src = src,
			     .count = count,
			     .to = to,
			     .from = from,
			     .ndim = 1,
			     .shape = { count },
			     .dst_strides = { 1 },
			     .src_strides = { 1 } };
	struct command command = { COMMAND_CAST, .count = count, .cast = { &cast, 1, true } };

	host_cast(host_best_isa(), &command, 0, host_cast_cost(&command));
}

int checked_cast(void *dst, uint32_t to, const void *src, const struct entry *entry, size_t count,
		 bool saturate)
{
	uint32_t spare[BLOCK]; /* nothing overflows a wider dtype */
	int ret = 0;

	if (!checked_cast_may_overflow(to, entry->dtype)) {
		if (dst && count)
			cast_dense(dst, to, src, entry->dtype, count);
		return 0;
	}
	/* The cast fills it, which the static analyser cannot see. */
	if (!dst)
		memset(spare, 0, sizeof(spare));
	for (size_t at = 0; at < count && !ret; at += BLOCK) {
		const char *in = (const char *)src + at * element_width(entry->dtype);
		char *out = dst ? (char *)dst + at * element_width(to) : (char *)spare;
		size_t part = min_u64(BLOCK, count - at);

		cast_dense(out, to, in, entry->dtype, part);
		if (!all_finite(out, part * element_width(to), to))
			ret = resolve_overflow(out, to, in, entry, part, saturate);
	}
	return ret;
}
