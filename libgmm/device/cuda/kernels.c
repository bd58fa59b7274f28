// SPDX-License-Identifier: MIT
/* Built by nvcc, into the image kernels_image. */
#include "device/cuda/group.h"

ELEMENT_INLINE struct cast_entry find_entry(const union cast_slot *table, uint32_t nr,
					    uint64_t index)
{
	uint32_t low = 0;

	while (nr > 1) {
		uint32_t half = nr / 2;

		if (table[low + half].entry.first <= index)
			low += half;
		nr -= half;
	}
	return table[low].entry;
}

/* Returns false if the cast has no such group. */
ELEMENT_INLINE bool find_group(const union cast_slot *table, const struct cast_entry *entry,
			       uint64_t group, struct side *dst, struct side *src)
{
	const uint32_t row = entry->flags & CAST_ROW_SECOND ? 1 : 0;
	uint64_t column = entry->ndim ? 0 : group * CAST_GROUP, dst_at = column, src_at = column;

	dst->stride = src->stride = 1;
	ROLLED
	for (uint32_t d = 0; d < entry->ndim; d++) {
		const struct cast_dim dim = table[entry->dims + d].dim;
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
	if (entry->ndim ? group != 0 : column >= entry->length)
		return false;

	dst->at = entry->dst + dst_at * element_width(entry->to);
	src->at = (char *)entry->src + src_at * element_width(entry->from);
	dst->count = entry->length - column < CAST_GROUP ? entry->length - column : CAST_GROUP;
	src->count = dst->count;
	return true;
}

ELEMENT_INLINE void cast_index(const union cast_slot *table, uint32_t nr, uint64_t index)
{
	const struct cast_entry entry = find_entry(table, nr, index);
	const uint64_t lane = index % CAST_WARP, first = (index - lane - entry.first) * CAST_TURNS;
	struct side dst, src;

	ROLLED
	for (uint32_t turn = 0; turn < CAST_TURNS; turn++) {
		if (!find_group(table, &entry, first + turn * CAST_WARP + lane, &dst, &src))
			return;
		cast_group(&entry, dst, src);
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
