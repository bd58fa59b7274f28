// SPDX-License-Identifier: MIT
#include <string.h>
#include <sys/mman.h>

#include "core/limits.h"
#include "load/checked_cast.h"
#include "load/worker.h"

struct load_buffer {
	char *input; /* request_size bytes of the file */
	char *output; /* as many again, if data is sliced or cast for a GPU */
	size_t output_used;
	struct transfer transfer;
};

struct load_worker {
	struct load_pipeline *p;
	char *scratch; /* one chunk, aligned for a cast */
	struct load_buffer buffers[2];
	struct read_batch batch;
	char *data[BATCH_CHUNKS]; /* where each chunk has been read to */
};

static uint64_t as_dtype(const struct read_target *t, uint64_t bytes)
{
	uint32_t from = t->entry->dtype;

	return t->dtype == from ?
		       bytes :
		       bytes / (gmm_dtype_bits(from) / 8) * (gmm_dtype_bits(t->dtype) / 8);
}

uint64_t load_chunk_output(const struct read_chunk *chunk, uint64_t *offset)
{
	const struct read_target *t = chunk->target;

	*offset = as_dtype(t, slice_bytes_before(&t->slice, chunk->offset));
	return as_dtype(t, slice_bytes_before(&t->slice, chunk->offset + chunk->size)) - *offset;
}

static bool is_verbatim(const struct read_chunk *chunk, uint64_t *offset)
{
	return load_chunk_output(chunk, offset) == chunk->size &&
	       chunk->target->dtype == chunk->target->entry->dtype;
}

/* Small enough to still be in the CPU's cache when it is verified. */
#define WARM_READ (512 * KIB)

/* Chooses where each chunk is read to. Returns true if direct I/O has already read them all. */
static bool begin_batch(struct load_worker *worker, struct load_buffer *buffer)
{
	const struct read_batch *b = &worker->batch;
	size_t lead = b->start % DIRECT_ALIGN;
	const struct load_pipeline *p = worker->p;
	char *at = buffer->input + lead;
	bool direct = p->cold && !(p->opts->flags & GMM_LOAD_BUFFERED) &&
		      b->source->ops->probe(b->source, b->start, b->size) == RESIDENCY_COLD &&
		      b->source->ops->read_direct(b->source, buffer->input, b->start - lead,
						  lead + b->size);

	for (size_t i = 0; i < b->count; at += b->chunks[i++].size) {
		const struct read_target *t = b->chunks[i].target;
		uint64_t offset;

		worker->data[i] = at;
		if (!direct && p->deliver && !t->on_gpu && is_verbatim(&b->chunks[i], &offset))
			worker->data[i] = t->dst + offset;
	}
	return direct;
}

/* Reads from chunk *@next on, which is at *@offset of the source, and advances both. */
static int read_more(struct load_worker *worker, size_t *next, uint64_t *offset)
{
	const struct read_batch *b = &worker->batch;
	uint64_t start = *offset, most = worker->p->cold ? b->size : WARM_READ;
	struct iovec iov[BATCH_CHUNKS];
	int count = 0;

	for (; *next < b->count && *offset - start < most; ++*next) {
		iov[count++] = (struct iovec){ worker->data[*next], b->chunks[*next].size };
		*offset += b->chunks[*next].size;
	}
	return b->source->ops->readv(b->source, iov, count, start);
}

/* Copies the part of a chunk that is in the target's slice. Returns its size. */
static size_t gather(char *to, const struct read_chunk *chunk, const char *data)
{
	const struct byte_slice *slice = &chunk->target->slice;
	uint64_t end = chunk->offset + chunk->size;
	size_t size = 0;

	for (uint64_t run = chunk->offset - chunk->offset % slice->period + slice->start; run < end;
	     run += slice->period) {
		uint64_t from = max_u64(run, chunk->offset),
			 until = min_u64(run + slice->size, end);

		if (from >= until)
			continue;
		memcpy(to + size, data + (from - chunk->offset), until - from);
		size += until - from;
	}
	return size;
}

/* If @to is NULL, only checks that the values fit. */
static int convert(struct load_worker *worker, char *to, const struct read_chunk *chunk,
		   const char *data)
{
	const struct read_target *t = chunk->target;
	size_t width = gmm_dtype_bits(t->entry->dtype) / 8, size = chunk->size;

	if (t->dtype == t->entry->dtype) {
		if (to)
			gather(to, chunk, data);
		return 0;
	}
	if (t->slice.size != t->slice.period || (uintptr_t)data % width) {
		size = gather(worker->scratch, chunk, data);
		data = worker->scratch;
	}
	return checked_cast(to, t->dtype, data, t->entry, size / width,
			    worker->p->opts->flags & GMM_LOAD_SATURATE);
}

static int deliver(struct load_worker *worker, struct load_buffer *buffer,
		   const struct read_chunk *chunk, char *data)
{
	const struct read_target *t = chunk->target;
	struct command copy = { COMMAND_COPY,
				.copy = { MEMORY_DEVICE, worker->p->staging_memory } };
	uint64_t offset;

	copy.count = load_chunk_output(chunk, &offset);
	copy.dst = t->dst + offset;
	if (!t->on_gpu)
		return data == copy.dst ? 0 : convert(worker, copy.dst, chunk, data);

	if (!is_verbatim(chunk, &offset)) {
		int ret = convert(worker, buffer->output + buffer->output_used, chunk, data);

		if (ret)
			return ret;
		data = buffer->output + buffer->output_used;
		buffer->output_used += align_up(copy.count, sizeof(uint64_t));
	}
	copy.src = data;

	/* Merge the copies of consecutive chunks of a tensor. */
	if (chunk != worker->batch.chunks && chunk[-1].target == t) {
		struct command *last =
			&buffer->transfer.commands.at[buffer->transfer.commands.count - 1];

		if (last->src + last->count == copy.src) {
			last->count += copy.count;
			return 0;
		}
	}
	return vec_push(&buffer->transfer.commands, copy);
}

/* Populating first turns a page that cannot be read into an error, instead of a SIGBUS. */
static int process_mapped_batch(struct load_worker *worker, struct load_buffer *buffer)
{
	const struct read_batch *b = &worker->batch;
	struct load_pipeline *p = worker->p;
	char *data = b->chunks[0].target->dst + b->chunks[0].offset;
	size_t lead = (uintptr_t)data % page_size();
	int ret = 0;

	/* One large read fills the page cache faster than faults do. */
	if (p->cold && b->source->ops->probe(b->source, b->start, b->size) != RESIDENCY_WARM)
		ret = source_read(b->source, buffer->input, b->size, b->start);
	if (!ret && madvise(data - lead, lead + b->size, MADV_POPULATE_READ) && errno != EINVAL)
		ret = b->source->ops->check_unchanged(b->source) ?: fail_errno("read its mapping");
	for (size_t i = 0; i < b->count && !ret && !(p->opts->flags & GMM_LOAD_NO_VERIFY); i++) {
		const struct read_chunk *chunk = &b->chunks[i];

		ret = entry_verify(chunk->target->entry, chunk->offset,
				   chunk->target->dst + chunk->offset, chunk->size);
	}
	if (!ret)
		ret = load_report_progress(p, b->size);
	return ret ? fail_in(ret, "%s", b->source->name) : 0;
}

static int process_batch(struct load_worker *worker, struct load_buffer *buffer)
{
	const struct read_batch *b = &worker->batch;
	struct load_pipeline *p = worker->p;
	int ret = transfer_wait(&buffer->transfer, p->queue);
	size_t read = !ret && begin_batch(worker, buffer) ? b->count : 0;
	uint64_t offset = b->start;

	buffer->output_used = 0;
	for (size_t i = 0; i < b->count && !ret; i++) {
		const struct read_chunk *chunk = &b->chunks[i];

		if (i == read)
			ret = read_more(worker, &read, &offset);
		if (!ret && !(p->opts->flags & GMM_LOAD_NO_VERIFY))
			ret = entry_verify(chunk->target->entry, chunk->offset, worker->data[i],
					   chunk->size);
		if (!ret)
			ret = p->deliver ? deliver(worker, buffer, chunk, worker->data[i]) :
					   convert(worker, NULL, chunk, worker->data[i]);
	}
	if (!ret)
		ret = transfer_submit(&buffer->transfer, p->queue);
	if (!ret && p->deliver)
		counter_add(p->gmm->counters, GMM_COUNTER_LOADED, b->size);
	if (!ret)
		ret = load_report_progress(p, b->size);
	return ret ? fail_in(ret, "%s", b->source->name) : 0;
}

int load_run_worker(void *pipeline, size_t number)
{
	struct load_worker *worker = calloc(1, sizeof(*worker));
	struct load_pipeline *p = pipeline;
	size_t buffers = p->queue ? 2 : 1;
	struct saved_error error = {};

	if (!worker)
		return no_memory();
	worker->p = p;
	for (size_t i = 0; i < buffers; i++) {
		worker->buffers[i].input =
			p->staging + number * p->worker_bytes + i * p->buffer_bytes;
		worker->buffers[i].output = worker->buffers[i].input + p->request_size;
	}
	worker->scratch = p->staging + number * p->worker_bytes + buffers * p->buffer_bytes;

	for (size_t turn = 0; !error.err && load_take_batch(p, &worker->batch); turn++) {
		struct load_buffer *buffer = &worker->buffers[turn % buffers];
		bool mapped = p->deliver && worker->batch.chunks[0].target->mapped;

		error_save(&error, (mapped ? process_mapped_batch : process_batch)(worker, buffer));
	}
	if (error.err)
		load_stop(p);
	for (size_t i = 0; i < buffers; i++) {
		error_save(&error, transfer_wait(&worker->buffers[i].transfer, p->queue));
		free(worker->buffers[i].transfer.commands.at);
	}
	free(worker);
	return error_restore(&error);
}
