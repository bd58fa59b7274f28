// SPDX-License-Identifier: MIT
/* What an open checkpoint tells without a context. */
#include <inttypes.h>
#include <string.h>

#include "core/opts.h"
#include "checkpoint/checkpoint.h"
#include "tensor/tensor.h"

const struct entry *checkpoint_entry(const struct gmm_checkpoint *checkpoint, const char *name)
{
	return *names_slot(&checkpoint->names, name);
}

const char *checkpoint_value(const struct gmm_checkpoint *checkpoint, const char *key)
{
	return shard_value(checkpoint->shards, key);
}

/* The open lets it pass, so that a caller who knows of a rewrite can still load the file. */
int checkpoint_check_header(const struct gmm_checkpoint *checkpoint, bool verify)
{
	const struct shard *shard = checkpoint->suspect;
	int ret;

	if (!verify || !shard)
		return 0;
	ret = fail(-EBADMSG,
		   "%s: either its header is damaged, or another tool has rewritten the file and "
		   "kept gmm's metadata. Download or save it again; or, if it was rewritten, turn "
		   "verification off, as with \"gmm convert --no-verify\"",
		   shard->mismatch);
	return checkpoint->nr_shards > 1 ? fail_in(ret, "shard \"%.200s\"", basename(shard->path)) :
					   ret;
}

int checkpoint_check_readable(const struct gmm_checkpoint *checkpoint, bool verify)
{
	int ret = checkpoint_check_header(checkpoint, verify);

	for (size_t i = 0; i < checkpoint->nr_shards && !ret; i++)
		ret = shard_check_format(&checkpoint->shards[i]);
	return ret;
}

static int read_stored(const struct entry *entry, uint64_t offset, char *buf, size_t size)
{
	return shard_read(entry->shard, buf, size,
			  entry->shard->data_start + entry->begin + offset);
}

static int read_verified(const struct entry *entry, uint64_t offset, char *buf, size_t size)
{
	uint64_t end = offset + size;
	char *spare = NULL;
	int ret = 0;

	for (uint64_t at = align_down(offset, CHUNK_SIZE); at < end && !ret; at += CHUNK_SIZE) {
		size_t bytes = min_u64(CHUNK_SIZE, entry_bytes(entry) - at);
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

/* Where a byte of a view, counted row-major, lies in its base. */
static uint64_t byte_in_base(const struct gmm_tensor *view, uint64_t width, uint64_t at)
{
	uint64_t index = at / width, offset = view->offset + at % width;

	for (uint32_t i = view->ndim; i--; index /= view->shape[i])
		offset += index % view->shape[i] * view->strides[i] * width;
	return offset;
}

/* Holds as much of the base in memory as these bytes are spread over. */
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
	uint64_t bytes = entry_bytes(entry);
	int ret;

	if (offset > bytes || size > bytes - offset)
		return fail(-EINVAL, "%zu bytes at offset %" PRIu64 " overrun tensor \"%s\"", size,
			    offset, entry->name);
	if (!size)
		return 0;
	if (!view)
		ret = read_data(entry, offset, buf, size, verify);
	else if (tensor_is_dense(&view->tensor))
		ret = read_data(view->base, view->tensor.offset + offset, buf, size, verify);
	else
		ret = read_strided(view, offset, buf, size, verify);
	return ret ? ret : shard_check_unchanged(view ? view->base->shard : entry->shard);
}

int checkpoint_entry_at(const struct gmm_checkpoint *checkpoint, size_t index,
			const struct entry **out)
{
	if (!checkpoint)
		return fail(-EINVAL, "the checkpoint is NULL");
	if (index >= checkpoint->entries.count)
		return fail(-ENOENT, "%s: it has no tensor %zu", checkpoint->path, index);
	*out = checkpoint->entries.at[index];
	return 0;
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
	ret = shard_check_format(entry->shard);
	if (!ret)
		ret = checkpoint_read(entry, offset, buf, size, !flags);
	return ret ? fail_in(ret, "%s", (entry->view ? entry->view->base : entry)->shard->path) : 0;
}

int gmm_checkpoint_entry(const struct gmm_checkpoint *checkpoint, size_t index,
			 struct gmm_entry *theirs)
{
	struct gmm_entry info = {};
	const struct entry *entry;
	int ret = checkpoint_entry_at(checkpoint, index, &entry);

	if (ret)
		return ret;
	info.name = entry->name;
	info.shape = entry->shape;
	info.bytes = entry_bytes(entry);
	info.file = entry->shard->path;
	info.view_of = entry->view ? entry->view->base->name : NULL;
	info.flags = entry->shard->flags | (entry->view && entry->view->tied ? GMM_ENTRY_TIED : 0);
	if (entry->view && entry->view->copy)
		info.flags |= GMM_ENTRY_COPY;
	info.dtype = entry->dtype;
	info.ndim = entry->ndim;
	if (entry->view && !entry->view->tied) {
		info.offset = entry->view->tensor.offset * 8 / gmm_dtype_bits(entry->dtype);
		info.strides = entry->view->tensor.strides;
	}
	return info_write(theirs, &info);
}

int gmm_checkpoint_find(const struct gmm_checkpoint *checkpoint, const char *name, size_t *index)
{
	const struct entry *entry;

	if (!checkpoint || !name || !index)
		return fail_null();
	entry = checkpoint_entry(checkpoint, name);
	if (!entry)
		return fail(-ENOENT, "%s: it has no tensor named \"%s\"", checkpoint->path, name);
	*index = entry->index;
	return 0;
}

int gmm_checkpoint_metadata(const struct gmm_checkpoint *checkpoint, size_t index, const char **key,
			    const char **value, size_t *length)
{
	if (!checkpoint || !key || !value)
		return fail_null();
	if (index >= checkpoint->metadata.count)
		return fail(-ENOENT, "%s: it has no metadata %zu", checkpoint->path, index);
	*key = checkpoint->metadata.at[index].key;
	*value = json_string_value(checkpoint->metadata.at[index].value);
	if (length)
		*length = json_string_length(checkpoint->metadata.at[index].value);
	return 0;
}
