// SPDX-License-Identifier: MIT
/* Encodes a cast command as the table that the cast kernels read; see kernels.h. */
#include "device/cuda/batch.h"

_Static_assert(CASTS_INLINE *(1 + GMM_MAX_DIMS) <= CAST_FEW_SLOTS, "they fit in the arguments");

static unsigned int nr_dims(const struct cast *cast)
{
	bool dense = cast->ndim == 1 && cast->dst_strides[0] == 1 && cast->src_strides[0] == 1;

	return dense ? 0 : cast->ndim;
}

size_t cuda_cast_table_slots(const struct command *command)
{
	size_t slots = command->cast.nr;

	for (size_t i = 0; i < command->cast.nr; i++)
		slots += nr_dims(&command->cast.each[i]);
	return slots;
}

static struct cast_dim dim_of(const struct cast *cast, unsigned int d)
{
	return (struct cast_dim){ div_up(cast->shape[d], d + 1 == cast->ndim ? CAST_GROUP : 1),
				  cast->dst_strides[d], cast->src_strides[d] };
}

/*
 * A warp's threads spread along the dimension with the smallest source stride. Its loads then
 * coalesce even if the cast transposes, and each thread still stores a whole group.
 */
static void write_dims(union cast_slot *slot, struct cast_desc *desc, const struct cast *cast)
{
	unsigned int first = cast_source_dim(cast);

	if (first + 1 != cast->ndim)
		desc->flags |= CAST_ROW_SECOND;
	slot++->dim = dim_of(cast, first);
	for (unsigned int d = cast->ndim; d--;)
		if (d != first)
			slot++->dim = dim_of(cast, d);
}

uint64_t cuda_cast_table_write(union cast_slot *table, const struct command *command)
{
	size_t dims = command->cast.nr;
	uint64_t count = 0;

	for (size_t i = 0; i < command->cast.nr; i++) {
		const struct cast *cast = &command->cast.each[i];
		uint64_t length = cast->shape[cast->ndim - 1];
		uint64_t groups = cast->count / length * div_up(length, CAST_GROUP);

		table[i].desc = (struct cast_desc){
			.dst = cast->dst,
			.src = cast->src,
			.first = count,
			.length = length,
			.dims = dims,
			.to = cast->to,
			.from = cast->from,
			.flags = cast->saturate ? CAST_SATURATE : 0,
			.ndim = nr_dims(cast),
		};
		if (nr_dims(cast))
			write_dims(&table[dims], &table[i].desc, cast);
		dims += nr_dims(cast);
		count += div_up(groups, CAST_WARP * CAST_ITERATIONS) * CAST_WARP;
	}
	return count;
}
