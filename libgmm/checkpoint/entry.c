// SPDX-License-Identifier: MIT
#include <inttypes.h>
#include <string.h>

#include "checkpoint/shard.h"

int entry_tie(struct view *view, const struct entry *base)
{
	view->entry = (struct entry){
		.name = view->entry.name,
		.shape = view->tensor.shape,
		.dtype = base->dtype,
		.ndim = base->ndim,
		.size = base->size,
		.shard = view->entry.shard,
		.view = view,
	};
	view->base = base;
	view->tied = true;
	if (gmm_tensor_init(&view->tensor, 0, base->dtype, base->ndim, base->shape))
		return -EBADMSG;
	return 0;
}

int entry_verify(const struct entry *entry, uint64_t offset, const void *chunk, size_t size)
{
	char sum[SUM_DIGITS];

	if (!entry->sums)
		return 0;
	checksum_print(sum, checksum(chunk, size));
	if (!memcmp(sum, entry->sums + offset / CHUNK_SIZE * SUM_DIGITS, SUM_DIGITS))
		return 0;
	return fail(-EBADMSG,
		    "tensor \"%.200s\" does not match its checksum, in the %zu bytes from %" PRIu64
		    " on: the file is damaged, or another tool has %s, in which case turn "
		    "verification off",
		    entry->name, size, offset,
		    entry->shard->has_header_sum ? "written into it in place" :
						   "rewritten it and kept gmm's metadata");
}

int entry_table_reset(struct entry_table *table, size_t count)
{
	size_t capacity = 4;

	while (capacity < 2 * count)
		capacity *= 2;
	free(table->slots);
	*table = (struct entry_table){ new_array(capacity, sizeof(struct entry *)), capacity - 1 };
	return table->slots ? 0 : no_memory();
}

struct entry **entry_table_slot(const struct entry_table *table, const char *name)
{
	size_t at = checksum(name, strlen(name)) & table->mask;

	while (table->slots[at] && strcmp(table->slots[at]->name, name) != 0)
		at = (at + 1) & table->mask;
	return &table->slots[at];
}
