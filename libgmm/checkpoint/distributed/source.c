// SPDX-License-Identifier: MIT
/*
 * A source whose bytes are the dense tensors, with zeroes between them. The checksums are those of
 * the chunks, so it verifies what it reads itself.
 */
#include "checkpoint/checkpoint.h"
#include "checkpoint/distributed/internal.h"
#include "io/io.h"

/* A read of a tensor's bytes from @offset on. */
struct tensor_read {
	struct assembly *a;
	const struct whole_tensor *tensor;
	char *buf;
	uint64_t offset;
	bool verify;
};

static struct assembly *as_assembly(struct source *s)
{
	return container_of(s, struct assembly, base);
}

static char *place_of(const struct tensor_read *r, const struct tensor_chunk *c, uint64_t at)
{
	return r->buf + (distributed_offset_of(r->tensor, c, at) - r->offset);
}

static bool by_blocks(const struct tensor_read *r, const struct tensor_chunk *c)
{
	return r->verify && c->stored->sums;
}

/* Reads in place if the bytes are consecutive in the tensor too. */
static int read_uncached(const struct tensor_read *r, const struct tensor_chunk *c, uint64_t at,
			 size_t size)
{
	const struct entry *stored = c->stored;
	char *to = place_of(r, c, at);
	char *data = place_of(r, c, at + size - 1) == to + size - 1 ? to : malloc(size);
	int ret;

	if (!data)
		return no_memory();
	if (stored->view)
		ret = checkpoint_read(stored, at, data, size, r->verify);
	else if (by_blocks(r, c))
		ret = distributed_read_blocks(stored, at, data, size);
	else
		ret = source_read(stored->shard->source, data, size, stored->offset + at);
	if (data == to)
		return ret;
	if (!ret)
		distributed_scatter(r->tensor, c, at, to, data, size);
	free(data);
	return ret;
}

/* The bytes are in one block. */
static int read_cached(const struct tensor_read *r, struct tensor_chunk *c, uint64_t at,
		       size_t size)
{
	struct cached_block *block;
	const char *data;
	int ret = distributed_get_block(&r->a->cache, c, align_down(at, CHUNK_SIZE), &block, &data);

	if (ret)
		return ret;
	distributed_scatter(r->tensor, c, at, place_of(r, c, at), data + at % CHUNK_SIZE, size);
	distributed_put_block(&r->a->cache, block, size);
	return 0;
}

static int read_chunk(const struct tensor_read *r, struct tensor_chunk *c, uint64_t at,
		      uint64_t end)
{
	const uint64_t whole_until = end == c->stored->size ? end : align_down(end, CHUNK_SIZE);
	struct rank_file *file = &r->a->files.at[c->file];
	int ret = 0;

	for (uint64_t until; at < end && !ret; at = until) {
		if (!by_blocks(r, c) || (!(at % CHUNK_SIZE) && at < whole_until)) {
			until = by_blocks(r, c) ? whole_until : end;
			ret = read_uncached(r, c, at, until - at);
		} else {
			until = min_u64(align_up(at + 1, CHUNK_SIZE), end);
			ret = read_cached(r, c, at, until - at);
		}
		file->reads++;
	}
	return ret ? fail_in(ret, "%s", file->name) : 0;
}

static size_t first_chunk(const struct whole_tensor *t, uint64_t offset)
{
	return first_index(i, t->chunks.count, t->chunks.at[i].reach > offset);
}

static int read_tensor(const struct tensor_read *r, size_t size)
{
	const struct whole_tensor *t = r->tensor;
	const uint64_t end = r->offset + size;
	int ret = 0;

	for (size_t i = first_chunk(t, r->offset);
	     i < t->chunks.count && t->chunks.at[i].first < end && !ret; i++) {
		struct tensor_chunk *c = &t->chunks.at[i];

		ret = read_chunk(r, c, distributed_bytes_before(t, c, r->offset),
				 distributed_bytes_before(t, c, end));
	}
	return ret;
}

/* Returns the first tensor that ends after @offset, or NULL. */
static const struct whole_tensor *tensor_from(const struct assembly *a, uint64_t offset)
{
	const struct whole_tensor *all = a->tensors.at;
	size_t index =
		first_index(i, a->tensors.count, all[i].entry.offset + all[i].entry.size > offset);

	return index < a->tensors.count ? &all[index] : NULL;
}

static int read_range(struct assembly *a, char *buf, size_t size, uint64_t offset, bool verify)
{
	int ret = 0;

	for (size_t step; size && !ret; buf += step, offset += step, size -= step) {
		const struct whole_tensor *t = tensor_from(a, offset);

		if (!t || offset < t->entry.offset) {
			step = t ? min_u64(size, t->entry.offset - offset) : size;
			memset(buf, 0, step);
		} else {
			const struct tensor_read r = { a, t, buf, offset - t->entry.offset,
						       verify };

			/* The request size bounds the memory for a chunk that is scattered. */
			step = min_u64(min_u64(size, a->base.request_size),
				       t->entry.size - r.offset);
			ret = read_tensor(&r, step);
		}
	}
	return ret;
}

static int read_ranges(struct source *s, struct iovec *iov, int count, uint64_t offset, bool verify)
{
	int ret = 0;

	for (; count-- && !ret; offset += iov++->iov_len)
		ret = read_range(as_assembly(s), iov->iov_base, iov->iov_len, offset, verify);
	return ret;
}

static int assembly_readv(struct source *s, struct iovec *iov, int count, uint64_t offset)
{
	return read_ranges(s, iov, count, offset, true);
}

static int assembly_readv_unverified(struct source *s, struct iovec *iov, int count,
				     uint64_t offset)
{
	return read_ranges(s, iov, count, offset, false);
}

/* It follows every read, and there can be thousands of files, so then it checks only those read. */
static int assembly_check_unchanged(struct source *s)
{
	struct assembly *a = as_assembly(s);
	bool any_read = false;

	for (size_t i = 0; i < a->files.count; i++)
		any_read |= a->files.at[i].reads != a->files.at[i].checked;
	for (size_t i = 0; i < a->files.count; i++) {
		struct rank_file *file = &a->files.at[i];
		struct source *source = file->shard.source;
		const uint64_t reads = file->reads;
		int ret;

		if (any_read && reads == file->checked)
			continue;
		ret = source->ops->check_unchanged(source);
		if (ret)
			return fail_in(ret, "%s", file->name);
		file->checked = reads;
	}
	return 0;
}

static enum residency assembly_probe(struct source *s, uint64_t offset, uint64_t size)
{
	const struct whole_tensor *t = tensor_from(as_assembly(s), offset);
	const struct tensor_chunk *c;
	struct source *source;
	uint64_t at;

	if (!t || !t->entry.size)
		return RESIDENCY_WARM;
	offset = max_u64(offset, t->entry.offset) - t->entry.offset;
	offset += min_u64(size, t->entry.size - offset) / 2;
	c = &t->chunks.at[first_chunk(t, offset)];
	at = distributed_bytes_before(t, c, offset);
	source = c->stored->shard->source;
	if (c->stored->view)
		return source->ops->probe(source, c->stored->view->base->offset, 1);
	return source->ops->probe(source, c->stored->offset + at, 1);
}

static int assembly_get_direct(struct source *s)
{
	return -1;
}

static uint64_t version_of(struct source *s)
{
	const struct stat *st = source_is_file(s) ? &source_as_file(s)->stat : NULL;
	uint64_t identity[6];

	if (!st)
		return s->ops->version(s);
	if (!io_write_protect(source_as_file(s)->fd))
		return source_unknown_version();
	identity[0] = st->st_dev;
	identity[1] = st->st_ino;
	identity[2] = st->st_size;
	identity[3] = st->st_mtim.tv_sec;
	identity[4] = st->st_ctim.tv_sec;
	identity[5] = (uint64_t)st->st_mtim.tv_nsec << 32 | st->st_ctim.tv_nsec;
	return checksum(identity, sizeof(identity));
}

static uint64_t assembly_version(struct source *s)
{
	const struct assembly *a = as_assembly(s);
	uint64_t digest = version_of(a->manifest);

	for (size_t i = 0; i < a->files.count; i++)
		digest = hash_u64(digest) + version_of(a->files.at[i].shard.source);
	return digest;
}

static void assembly_close(struct source *s)
{
	struct assembly *a = as_assembly(s);

	distributed_cache_clear(&a->cache);
	for (size_t i = 0; i < a->tensors.count; i++) {
		struct whole_tensor *t = &a->tensors.at[i];

		for (size_t k = 0; k < t->chunks.count; k++)
			free(t->chunks.at[k].offsets);
		free(t->chunks.at);
		free(t->shape);
	}
	for (size_t i = 0; i < a->files.count; i++)
		shard_close(&a->files.at[i].shard);
	for (size_t i = 0; i < a->strings.count; i++)
		free(a->strings.at[i]);
	source_close(a->manifest);
	free(a->tensors.at);
	free(a->values.at);
	free(a->files.at);
	free(a->strings.at);
	free(a);
}

static const struct source_ops assembly_ops = {
	.readv = assembly_readv,
	.readv_unverified = assembly_readv_unverified,
	.check_unchanged = assembly_check_unchanged,
	.close = assembly_close,
	.probe = assembly_probe,
	.get_direct = assembly_get_direct,
	.version = assembly_version,
};

struct assembly *distributed_new_assembly(struct source *manifest)
{
	struct assembly *a = calloc(1, sizeof(*a));

	if (!a)
		return NULL;
	a->manifest = source_get(manifest);
	a->base = (struct source){ .ops = &assembly_ops,
				   .name = manifest->name,
				   .request_size = manifest->request_size,
				   .queue_depth = manifest->queue_depth,
				   .sequential = manifest->sequential };
	return a;
}

char *distributed_keep(struct assembly *a, char *string)
{
	if (string && !vec_push(&a->strings, string))
		return string;
	free(string);
	(void)no_memory();
	return NULL;
}
