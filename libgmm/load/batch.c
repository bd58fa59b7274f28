// SPDX-License-Identifier: MIT
/* Divides what the targets need into chunks, and hands those to the workers in batches. */
#include <time.h>

#include "load/worker.h"

#define POLL_MS 100

uint64_t load_output_before(const struct read_target *t, uint64_t offset)
{
	uint64_t bytes = slice_bytes_before(&t->slice, offset);
	uint32_t from = t->entry->dtype;

	return t->dtype == from ?
		       bytes :
		       bytes / (gmm_dtype_bits(from) / 8) * (gmm_dtype_bits(t->dtype) / 8);
}

uint64_t load_chunk_output(const struct read_chunk *chunk, uint64_t *offset)
{
	*offset = load_output_before(chunk->target, chunk->offset);
	return load_output_before(chunk->target, chunk->offset + chunk->size) - *offset;
}

/* Returns the start of the slice's first run that ends after @offset. */
static uint64_t run_from(const struct byte_slice *slice, uint64_t offset)
{
	uint64_t run = offset - offset % slice->period + slice->start;

	return run + slice->size <= offset ? run + slice->period : run;
}

/* Returns the end of the slice's last byte before @offset. There must be one. */
static uint64_t end_before(const struct byte_slice *slice, uint64_t offset)
{
	uint64_t run = run_from(slice, offset);

	return run < offset ? offset : run - slice->period + slice->size;
}

/* Finds the target's first chunk from @offset on. Returns false if there is none. */
static bool find_chunk(const struct load_pipeline *p, const struct read_target *t, uint64_t offset,
		       struct read_chunk *chunk)
{
	const struct byte_slice *slice = &t->slice;
	uint64_t run, end;

	if (offset >= t->entry->size || !slice->size)
		return false;
	run = run_from(slice, offset);
	offset = max_u64(offset, run);
	if (offset >= t->entry->size)
		return false;

	if (load_verifies(p, t)) {
		offset = align_down(offset, CHUNK_SIZE);
		end = min_u64(offset + CHUNK_SIZE, t->entry->size);
	} else if (slice->period - slice->size > p->max_gap) {
		end = min_u64(offset + CHUNK_SIZE, run + slice->size);
	} else {
		end = end_before(slice, min_u64(offset + CHUNK_SIZE, t->entry->size));
	}
	*chunk = (struct read_chunk){ t, offset, end - offset };
	return true;
}

uint64_t load_bytes_needed(const struct load_pipeline *p, size_t max_gap)
{
	uint64_t bytes = 0;

	for (const struct read_target *t = p->targets; t < p->targets + p->count; t++) {
		const uint64_t gap = t->slice.period - t->slice.size;
		struct read_chunk chunk = {};

		if (!t->slice.size)
			continue;
		if (gap && load_verifies(p, t))
			while (find_chunk(p, t, chunk.offset + chunk.size, &chunk))
				bytes += chunk.size;
		else if (gap <= max_gap)
			bytes += t->entry->size - gap;
		else
			bytes += slice_bytes_before(&t->slice, t->entry->size);
	}
	return bytes;
}

/* Moves to the next chunk that is needed, without taking it. Caller holds the lock. */
static bool peek_chunk(struct load_pipeline *p, struct read_chunk *chunk)
{
	for (; p->next_target < p->count; p->next_target++, p->next_offset = 0)
		if (find_chunk(p, &p->targets[p->next_target], p->next_offset, chunk))
			return true;
	return false;
}

/*
 * Warm batches shrink towards the end of a load, so that the threads finish together. Until then
 * they exceed a huge page, or two workers would fault on the same one, and each would clear its
 * own.
 */
static size_t batch_limit(const struct load_pipeline *p)
{
	size_t most = p->request_size - BATCH_PADDING;

	if (p->mode != READ_WARM || p->queue || p->nr_workers == 1)
		return most;
	return min_u64(most, max_u64(p->unread / (2 * p->nr_workers), MIN_BATCH / 2));
}

/* Returns whether @chunk can follow the batch's last one. Sets *@gap to the bytes read between. */
static bool can_follow(const struct load_pipeline *p, const struct read_batch *b,
		       const struct read_chunk *chunk, uint64_t *gap)
{
	const struct read_chunk *last = &b->chunks[b->count - 1];
	const uint64_t end = load_chunk_start(last) + last->size;

	if (chunk->target->entry->shard->source != b->source ||
	    chunk->target->mapped != last->target->mapped || load_chunk_start(chunk) < end)
		return false;
	*gap = load_chunk_start(chunk) - end;
	if (*gap <= p->max_gap)
		return true;
	*gap = 0;
	return p->mode == READ_WARM && !chunk->target->mapped;
}

bool load_take_batch(struct load_pipeline *p, struct read_batch *b)
{
	uint64_t output = 0, offset, gap = 0, limit;
	struct read_chunk chunk;

	b->count = b->size = 0;
	pthread_mutex_lock(&p->lock);
	b->number = p->next_batch++;
	limit = batch_limit(p);
	while (!p->stopped && b->count < BATCH_CHUNKS && peek_chunk(p, &chunk)) {
		if (chunk.target->on_gpu)
			output += align_up(load_chunk_output(&chunk, &offset), sizeof(uint64_t));
		if (!b->count) {
			b->source = chunk.target->entry->shard->source;
			b->start = load_chunk_start(&chunk);
		} else if (!can_follow(p, b, &chunk, &gap) || b->size + gap + chunk.size > limit ||
			   output > p->request_size) {
			break;
		}
		b->chunks[b->count++] = chunk;
		b->size += gap + chunk.size;
		p->next_offset = chunk.offset + chunk.size;
	}
	p->unread -= min_u64(p->unread, b->size);
	pthread_mutex_unlock(&p->lock);
	return b->count;
}

void load_fail(struct load_pipeline *p, const struct read_batch *batch, int err)
{
	error_prefix("%s", batch->source->name);
	pthread_mutex_lock(&p->lock);
	/* A failure cancels the requests of earlier batches too. */
	if (!p->error.err || (batch->number < p->failed_batch && err != -ECANCELED)) {
		p->error.err = 0;
		p->failed_batch = batch->number;
		error_save(&p->error, err);
	}
	p->stopped = true;
	pthread_mutex_unlock(&p->lock);
}

/* Leaves out the gaps, since which of those are read can differ between the passes. */
static uint64_t progress_of(const struct load_pipeline *p, const struct read_batch *b)
{
	uint64_t bytes = 0;

	for (const struct read_chunk *c = b->chunks; c < b->chunks + b->count; c++)
		bytes += load_verifies(p, c->target) ?
				 c->size :
				 slice_bytes_before(&c->target->slice, c->offset + c->size) -
					 slice_bytes_before(&c->target->slice, c->offset);
	return bytes;
}

int load_report_progress(struct load_pipeline *p, const struct read_batch *batch)
{
	uint64_t bytes;
	bool cancel;

	if (!p->opts->progress)
		return 0;
	bytes = batch ? progress_of(p, batch) : 0;
	pthread_mutex_lock(&p->lock);
	p->done += bytes;
	cancel = !p->stopped && p->opts->progress(p->opts->progress_arg, p->done, p->total);
	p->stopped |= cancel;
	pthread_mutex_unlock(&p->lock);
	return cancel ? fail(-ECANCELED, "cancelled") : 0;
}

int load_poll(void *pipeline)
{
	struct load_pipeline *p = pipeline;
	struct timespec time;
	uint64_t now;
	bool stopped;

	clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
	now = (uint64_t)time.tv_sec * 1000 + time.tv_nsec / 1000000;
	pthread_mutex_lock(&p->lock);
	if (!p->stopped && p->opts->progress && now >= p->next_poll) {
		p->next_poll = now + POLL_MS;
		p->stopped = p->opts->progress(p->opts->progress_arg, p->done, p->total);
		if (p->stopped)
			error_save(&p->error, fail(-ECANCELED, "cancelled"));
	}
	stopped = p->stopped;
	pthread_mutex_unlock(&p->lock);
	return stopped ? fail(-ECANCELED, "cancelled") : 0;
}
