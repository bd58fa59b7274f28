// SPDX-License-Identifier: MIT
/* Reads part of one tensor into ordinary memory, on the calling thread. */
#include <inttypes.h>
#include <string.h>

#include "checkpoint/checkpoint.h"
#include "core/opts.h"
#include "tensor/tensor.h"

static int read_stored(const struct entry *entry, uint64_t offset, char *buf, size_t size)
{
	return source_read(entry->shard->source, buf, size, entry->offset + offset);
}

static int read_verified(const struct entry *entry, uint64_t offset, char *buf, size_t size)
{
	uint64_t end = offset + size;
	char *spare = NULL;
	int ret = 0;

	for (uint64_t at = align_down(offset, CHUNK_SIZE); at < end && !ret; at += CHUNK_SIZE) {
		size_t bytes = min_u64(CHUNK_SIZE, entry->size - at);
		uint64_t from = max_u64(at, offset), until = min_u64(at + bytes, end);
		char *chunk = buf + (from - offset);

		if (until - from < bytes)
			chunk = spare = spare ? spare : malloc(CHUNK_SIZE);
		ret = chunk ? read_stored(entry, at, chunk, bytes) : no_memory();
		if (!ret)
			ret = entry_verify(entry, at, chunk, bytes);
		if (!ret && chunk == spare)
			memcpy(buf + (from - offset), spare + (from - at), until - from);
	}
	free(spare);
	return ret;
}

static int read_data(const struct entry *entry, uint64_t offset, char *buf, size_t size,
		     bool verify)
{
	return verify && entry->sums ? read_verified(entry, offset, buf, size) :
				       read_stored(entry, offset, buf, size);
}

/* Returns the offset in the base of byte @at of the view, counted row-major. */
static uint64_t byte_in_base(const struct gmm_tensor *view, uint64_t width, uint64_t at)
{
	uint64_t index = at / width, offset = view->offset + at % width;

	for (uint32_t i = view->ndim; i--; index /= view->shape[i])
		offset += index % view->shape[i] * view->strides[i] * width;
	return offset;
}

/* Reads all of the base that these bytes span into memory. */
static int read_strided(const struct view *view, uint64_t offset, char *buf, size_t size,
			bool verify)
{
	uint64_t width = gmm_dtype_bits(view->tensor.dtype) / 8, end = offset + size;
	uint64_t low = UINT64_MAX, high = 0;
	char *base;
	int ret;

	for (uint64_t at = align_down(offset, width); at < end; at += width) {
		uint64_t from = byte_in_base(&view->tensor, width, at);

		low = min_u64(low, from);
		high = max_u64(high, from + width);
	}
	base = new_array(high - low, 1);
	ret = base ? read_data(view->base, low, base, high - low, verify) : no_memory();
	for (uint64_t at = offset; at < end && !ret; at = align_up(at + 1, width))
		memcpy(buf + (at - offset), base + (byte_in_base(&view->tensor, width, at) - low),
		       min_u64(align_up(at + 1, width), end) - at);
	free(base);
	return ret;
}

int checkpoint_read(const struct entry *entry, uint64_t offset, void *buf, size_t size, bool verify)
{
	const struct view *view = entry->view;
	struct source *source = (view ? view->base : entry)->shard->source;
	uint64_t bytes = entry->size;
	int ret;

	if (offset > bytes || size > bytes - offset)
		return fail(-EINVAL, "%zu bytes at offset %" PRIu64 " overrun tensor \"%s\"", size,
			    offset, entry->name);
	if (!size)
		ret = 0;
	else if (!view)
		ret = read_data(entry, offset, buf, size, verify);
	else if (tensor_is_dense(&view->tensor))
		ret = read_data(view->base, view->tensor.offset + offset, buf, size, verify);
	else
		ret = read_strided(view, offset, buf, size, verify);
	return ret ? ret : source->ops->check_unchanged(source);
}

int gmm_checkpoint_read(const struct gmm_checkpoint *checkpoint, size_t index, uint64_t offset,
			void *buf, size_t size, uint32_t flags)
{
	const struct entry *entry;
	int ret = checkpoint_entry_at(checkpoint, index, &entry);

	if (!ret)
		ret = buf || !size ? check_flags(flags, GMM_LOAD_NO_VERIFY) : fail_null();
	if (ret)
		return ret;
	ret = checkpoint_check_header(checkpoint, !flags);
	if (ret)
		return fail_in(ret, "%s", checkpoint->path);
	ret = shard_check_version(entry->shard);
	if (!ret)
		ret = checkpoint_read(entry, offset, buf, size, !flags);
	return ret ? fail_in(ret, "%s",
			     (entry->view ? entry->view->base : entry)->shard->source->name) :
		     0;
}
