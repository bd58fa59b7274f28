// SPDX-License-Identifier: MIT
/* Where the bytes of a chunk are in its tensor. Neither is empty. */
#include <inttypes.h>

#include "checkpoint/distributed/internal.h"

/* Each chunk is compared with those beside it, so their number needs a limit. */
#define WIDTH_MAX 16384

uint64_t distributed_bytes_before(const struct whole_tensor *t, const struct tensor_chunk *c,
				  uint64_t offset)
{
	uint64_t stride = t->entry.size, own_stride = c->stored->size, bytes = 0;

	for (uint32_t d = 0; d < t->ndim; d++, offset %= stride) {
		int64_t index;

		stride /= t->shape[d];
		own_stride /= c->sizes[d];
		index = (int64_t)(offset / stride) - c->offsets[d];
		if (index < 0)
			return bytes;
		if (index >= c->sizes[d])
			return bytes + c->sizes[d] * own_stride;
		bytes += index * own_stride;
	}
	return bytes + offset;
}

uint64_t distributed_offset_of(const struct whole_tensor *t, const struct tensor_chunk *c,
			       uint64_t at)
{
	uint64_t stride = t->entry.size, own_stride = c->stored->size, offset = 0;

	for (uint32_t d = 0; d < t->ndim; d++, at %= own_stride) {
		stride /= t->shape[d];
		own_stride /= c->sizes[d];
		offset += (c->offsets[d] + at / own_stride) * stride;
	}
	return offset + at;
}

/* Runs of @size bytes, which come in groups of @count that are @period apart in the tensor. */
struct chunk_runs {
	uint64_t size, period, count;
};

static struct chunk_runs runs_of(const struct whole_tensor *t, const struct tensor_chunk *c)
{
	struct chunk_runs runs = { c->stored->size, t->entry.size, 1 }, step = runs;

	for (uint32_t d = 0; d < t->ndim; d++) {
		if (c->sizes[d] != t->shape[d])
			runs = step;
		step = (struct chunk_runs){ step.size / c->sizes[d], step.period / t->shape[d],
					    c->sizes[d] };
	}
	return runs;
}

void distributed_scatter(const struct whole_tensor *t, const struct tensor_chunk *c, uint64_t at,
			 char *to, const char *data, size_t size)
{
	const uint64_t base = distributed_offset_of(t, c, at), end = at + size;
	const struct chunk_runs runs = runs_of(t, c);

	while (at < end) {
		uint64_t place = distributed_offset_of(t, c, at) - base;
		uint64_t length = runs.size - at % runs.size;

		for (uint64_t i = at / runs.size % runs.count; i < runs.count && at < end; i++) {
			length = min_u64(length, end - at);
			memcpy(to + place, data, length);
			data += length;
			at += length;
			place += length + runs.period - runs.size;
			length = runs.size;
		}
	}
}

static int by_first(const void *left, const void *right)
{
	const struct tensor_chunk *a = left, *b = right;

	return compare(a->first, b->first);
}

static bool overlap(uint32_t ndim, const struct tensor_chunk *a, const struct tensor_chunk *b)
{
	for (uint32_t d = 0; d < ndim; d++)
		if (a->offsets[d] >= b->offsets[d] + b->sizes[d] ||
		    b->offsets[d] >= a->offsets[d] + a->sizes[d])
			return false;
	return true;
}

int distributed_tile(struct whole_tensor *t, size_t *width)
{
	struct tensor_chunk *chunks = t->chunks.at;
	uint64_t reach = 0, covered = 0;

	for (size_t i = 0; i < t->chunks.count; i++)
		chunks[i].first = distributed_offset_of(t, &chunks[i], 0);
	vec_sort(&t->chunks, by_first);

	for (size_t i = 0, oldest = 0; i < t->chunks.count; i++) {
		struct tensor_chunk *c = &chunks[i];

		c->reach = reach =
			max_u64(reach, distributed_offset_of(t, c, c->stored->size - 1) + 1);
		while (chunks[oldest].reach <= c->first)
			oldest++;
		if (i - oldest >= WIDTH_MAX)
			return fail(-EBADMSG,
				    "too many of its chunks are side by side" LIMIT_IS(WIDTH_MAX));
		for (size_t k = oldest; k < i; k++)
			if (overlap(t->ndim, &chunks[k], c))
				return fail(-EBADMSG, "two of its chunks overlap");
		*width = max_u64(*width, i - oldest + 1);
		covered += c->stored->size;
		list_init(&c->blocks);
	}
	if (covered < t->entry.size)
		return fail(-EBADMSG,
			    "its chunks leave a gap: they have %" PRIu64 " of its %" PRIu64
			    " bytes, so not all of its ranks took part in the save",
			    covered, t->entry.size);
	return 0;
}
