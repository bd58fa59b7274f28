// SPDX-License-Identifier: MIT
/* Reads part of one tensor into ordinary memory, on the calling thread. */
#include <inttypes.h>
#include <string.h>

#include "checkpoint/checkpoint.h"
#include "checkpoint/strided.h"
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

/* Verifies the chunks where they are, and copies only what was asked for. */
static int read_verified_in_memory(const struct entry *entry, uint64_t offset, char *buf,
				   size_t size)
{
	struct source *source = entry->shard->source;
	const char *data = source->ops->address(source, entry->offset);
	int ret = 0;

	for (uint64_t at = align_down(offset, CHUNK_SIZE); at < offset + size && !ret;
	     at += CHUNK_SIZE)
		ret = entry_verify(entry, at, data + at, min_u64(CHUNK_SIZE, entry->size - at));
	return ret ?: read_stored(entry, offset, buf, size);
}

static int read_data(const struct entry *entry, uint64_t offset, char *buf, size_t size,
		     bool verify)
{
	/* A whole chunk is better verified after its copy, while it is in the CPU's cache. */
	if (verify && entry->sums && size < CHUNK_SIZE && entry->shard->source->ops->address)
		return read_verified_in_memory(entry, offset, buf, size);
	if (verify && entry->sums)
		return read_verified(entry, offset, buf, size);
	return source_readv(entry->shard->source, &(struct iovec){ buf, size }, 1,
			    entry->offset + offset, verify);
}

/* Bytes of a base that have been read. */
struct base_span {
	const struct entry *base;
	uint64_t start, end;
	bool verified;
	char bytes[];
};

static int read_span(const struct entry *base, uint64_t start, uint64_t end, bool verify,
		     struct base_span **out)
{
	struct base_span *span = malloc(sizeof(*span) + (end - start));

	*out = span;
	if (!span)
		return no_memory();
	*span = (struct base_span){ base, start, end, verify };
	return read_data(base, start, span->bytes, end - start, verify);
}

/*
 * Reads all of the base that these bytes span into memory. Each part of a transposed tensor spans
 * nearly all of it, so such a span is widened, and is kept until the tensor's end has been read.
 */
static int read_strided(const struct view *view, uint64_t offset, char *buf, size_t size,
			bool verify)
{
	struct shard *shard = view->base->shard;
	struct base_span *span = atomic_exchange(&shard->span, NULL);
	uint64_t start, end, first, last;
	bool scattered;
	int ret = 0;

	strided_span(&view->tensor, offset, size, &start, &end);
	scattered = (end - start) / 2 > size;
	if (!span || span->base != view->base || span->start > start || span->end < end ||
	    (verify && !span->verified)) {
		const uint64_t margin = scattered ? end - start : 0;

		free(span);
		strided_span(&view->tensor, 0, view->entry.size, &first, &last);
		ret = read_span(view->base, start - min_u64(start - first, margin),
				min_u64(end + margin, last), verify, &span);
	}
	if (!ret)
		strided_gather(&view->tensor, offset, size, span->bytes, span->start, buf);
	if (!ret && scattered && offset + size < view->entry.size)
		span = atomic_exchange(&shard->span, span);
	free(span);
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

int gmm_checkpoint_read_file(const struct gmm_checkpoint *checkpoint, uint64_t offset, void *buf,
			     size_t size, uint64_t *length)
{
	struct source *source;
	int ret;

	if (!checkpoint || (size && !buf))
		return fail_null();
	if (checkpoint->nr_shards != 1)
		return fail(-EINVAL, "%s: it has %zu files, not one", checkpoint->path,
			    checkpoint->nr_shards);
	source = checkpoint->shards[0].source;
	if (offset > source->size || size > source->size - offset)
		return fail(-EINVAL, "%s: the bytes to read are past its end", source->name);
	if (length)
		*length = source->size;
	ret = (size ? source_read(source, buf, size, offset) : 0) ?:
		      source->ops->check_unchanged(source);
	return ret ? fail_in(ret, "%s", source->name) : 0;
}
