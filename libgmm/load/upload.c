// SPDX-License-Identifier: MIT
/*
 * Copies a slot's data to the GPU. A copy call costs as much as a few hundred KiB take to cross
 * PCIe, so many small tensors cross in one copy, and a kernel scatters them. Even neighbours cannot
 * share a plain copy, since they may be in different allocations of the driver's.
 */
#include "load/worker.h"

/* Fewer copies cost no more than one copy and a kernel. */
#define MIN_SCATTERED 4
/* The most unused bytes between two tensors that one copy takes along. */
#define MAX_SLACK (64 * KIB)
/* A dense cast has no dimensions to describe, so this many need no more room than CASTS_INLINE. */
#define SCATTER_CASTS (CASTS_INLINE * (1 + GMM_MAX_DIMS))

static struct command upload(const struct load_pipeline *p, char *dst, const char *src, size_t size)
{
	return (struct command){ COMMAND_COPY, size, dst, src,
				 .copy = { MEMORY_DEVICE, p->staging_memory } };
}

int load_add_upload(struct load_pipeline *p, struct load_slot *slot, char *dst, const char *src,
		    size_t size, bool same_target)
{
	if (same_target) {
		struct command *last = &slot->copies.at[slot->copies.count - 1];

		if (last->src + last->count == src) {
			last->count += size;
			return 0;
		}
	}
	return vec_push(&slot->copies, upload(p, dst, src, size));
}

/* Returns a cast that copies bytes, in the widest elements that are aligned. */
static struct cast dense_copy(char *dst, const char *src, uint64_t size)
{
	static const uint8_t dtypes[] = { GMM_U8, GMM_U16, GMM_U32, GMM_U64 };
	const int shift =
		__builtin_ctzll((uintptr_t)dst | (uintptr_t)src | size | sizeof(uint64_t));

	return (struct cast){ .dst = dst,
			      .src = src,
			      .count = size >> shift,
			      .to = dtypes[shift],
			      .from = dtypes[shift],
			      .ndim = 1,
			      .shape = { size >> shift },
			      .dst_strides = { 1 },
			      .src_strides = { 1 } };
}

/* The slot has capacity for the commands and the casts. */
static void scatter(struct load_pipeline *p, struct load_slot *slot, const struct command *copies,
		    size_t count)
{
	const struct command *last = &copies[count - 1];
	struct command *command = &slot->transfer.commands.at[slot->transfer.commands.count++];

	*command = upload(p, p->scatter + (copies->src - slot->input), copies->src,
			  last->src + last->count - copies->src);
	for (size_t i = 0; i < count; i++) {
		struct cast *cast = &slot->casts.at[slot->casts.count++];

		*cast = dense_copy(copies[i].dst, p->scatter + (copies[i].src - slot->input),
				   copies[i].count);
		if (i % SCATTER_CASTS == 0) {
			command = &slot->transfer.commands.at[slot->transfer.commands.count++];
			*command = (struct command){ COMMAND_CAST, .cast.each = cast };
		}
		command->count += cast->count;
		command->cast.nr++;
	}
}

static int by_source(const void *left, const void *right)
{
	const struct command *a = left, *b = right;

	return compare(a->src, b->src);
}

int load_submit_uploads(struct load_pipeline *p, struct load_slot *slot)
{
	struct command *copies = slot->copies.at;
	const size_t count = slot->copies.count;
	int ret;

	if (!count)
		return 0;
	slot->copies.count = slot->casts.count = 0;
	ret = vec_reserve(&slot->transfer.commands, count);
	if (!ret && p->scatter)
		ret = vec_reserve(&slot->casts, count);
	if (ret)
		return ret;

	qsort(copies, count, sizeof(*copies), by_source);
	for (size_t first = 0, end; first < count; first = end) {
		for (end = first + 1; end < count; end++)
			if (copies[end].src >
			    copies[end - 1].src + copies[end - 1].count + MAX_SLACK)
				break;
		if (p->scatter && end - first >= MIN_SCATTERED)
			scatter(p, slot, copies + first, end - first);
		else
			while (first < end)
				slot->transfer.commands.at[slot->transfer.commands.count++] =
					copies[first++];
	}
	pthread_mutex_lock(&p->submit_lock);
	ret = transfer_submit(&slot->transfer, p->queue);
	pthread_mutex_unlock(&p->submit_lock);
	return ret;
}
