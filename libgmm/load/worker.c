// SPDX-License-Identifier: MIT
/* A thread of the load pipeline, which verifies, slices and casts the batches that it reads. */
#include <string.h>
#include <sys/mman.h>

#include "core/limits.h"
#include "load/checked_cast.h"
#include "load/worker.h"

/* A sequential source delivers this much in the time that it takes to seek. */
#define MAX_SEQUENTIAL_GAP (8 * MIB)

struct load_worker {
	struct load_pipeline *p;
	struct io_ring *ring; /* NULL if it reads synchronously */
	char *scratch; /* one chunk, aligned for a cast; allocated when first needed */
	struct load_slot *slots;
};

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
	if ((uintptr_t)data % width ||
	    slice_bytes_before(&t->slice, chunk->offset + size) !=
		    slice_bytes_before(&t->slice, chunk->offset) + size) {
		worker->scratch = worker->scratch ?: aligned_alloc(CACHE_LINE, CHUNK_SIZE);
		if (!worker->scratch)
			return no_memory();
		size = gather(worker->scratch, chunk, data);
		data = worker->scratch;
	}
	return checked_cast(to, t->dtype, data, t->entry, size / width,
			    worker->p->opts->flags & GMM_LOAD_SATURATE);
}

static int deliver(struct load_worker *worker, struct load_slot *slot,
		   const struct read_chunk *chunk, char *data)
{
	const struct read_target *t = chunk->target;
	const bool same_target = chunk != slot->batch.chunks && chunk[-1].target == t;
	uint64_t offset, size = load_chunk_output(chunk, &offset);

	if (!t->on_gpu)
		return data == t->dst + offset ? 0 : convert(worker, t->dst + offset, chunk, data);

	if (!same_target)
		slot->output_used = align_up(slot->output_used, sizeof(uint64_t));
	if (size != chunk->size || t->dtype != t->entry->dtype) {
		int ret = convert(worker, slot->output + slot->output_used, chunk, data);

		if (ret)
			return ret;
		data = slot->output + slot->output_used;
		slot->output_used += size;
	}
	return load_add_upload(worker->p, slot, t->dst + offset, data, size, same_target);
}

static bool is_mapped(const struct load_pipeline *p, const struct read_batch *b)
{
	return p->deliver && b->chunks[0].target->mapped;
}

/* Populating first turns a page that cannot be read into an error, instead of a SIGBUS. */
static int process_mapped_batch(struct load_pipeline *p, struct load_slot *slot)
{
	const struct read_batch *b = &slot->batch;
	char *data = b->chunks[0].target->dst + b->chunks[0].offset;
	size_t lead = (uintptr_t)data % page_size();
	int ret = 0;

	/* One large read fills the page cache faster than faults do. */
	if (p->mode == READ_BUFFERED &&
	    b->source->ops->probe(b->source, b->start, b->size) != RESIDENCY_WARM)
		ret = load_read_and_discard(slot, b->start, b->size);
	if (!ret && madvise(data - lead, lead + b->size, MADV_POPULATE_READ) && errno != EINVAL)
		ret = b->source->ops->check_unchanged(b->source) ?: fail_errno("read its mapping");
	for (const struct read_chunk *c = b->chunks; c < b->chunks + b->count && !ret; c++)
		if (load_verifies(p, c->target))
			ret = entry_verify(c->target->entry, c->offset, c->target->dst + c->offset,
					   c->size);
	return ret;
}

/* A pass that delivers nothing has no need to copy what is in memory already. */
static int check_batch_in_memory(struct load_worker *worker, const struct read_batch *b)
{
	int ret = 0;

	for (const struct read_chunk *c = b->chunks; c < b->chunks + b->count && !ret; c++) {
		const char *data = b->source->ops->address(b->source, load_chunk_start(c));

		if (load_verifies(worker->p, c->target))
			ret = entry_verify(c->target->entry, c->offset, data, c->size);
		if (!ret)
			ret = convert(worker, NULL, c, data);
	}
	return ret;
}

static int process_batch(struct load_worker *worker, struct load_slot *slot)
{
	const struct read_batch *b = &slot->batch;
	struct load_pipeline *p = worker->p;
	int ret = 0;

	if (!p->deliver && b->source->ops->address)
		return check_batch_in_memory(worker, b);
	load_end_direct(p, slot, worker->ring);
	for (size_t i = 0; i < b->count && !ret; i++) {
		const struct read_chunk *chunk = &b->chunks[i];

		if (i == slot->nr_read)
			ret = load_read_more(p, slot);
		if (!ret && load_verifies(p, chunk->target))
			ret = entry_verify(chunk->target->entry, chunk->offset, slot->data[i],
					   chunk->size);
		if (!ret)
			ret = p->deliver ? deliver(worker, slot, chunk, slot->data[i]) :
					   convert(worker, NULL, chunk, slot->data[i]);
	}
	if (!ret)
		ret = load_submit_uploads(p, slot);
	if (!ret && p->deliver)
		counter_add(p->gmm->counters, GMM_COUNTER_LOADED, b->size);
	return ret;
}

static int finish_batch(struct load_worker *worker, struct load_slot *slot)
{
	struct load_pipeline *p = worker->p;
	int ret = is_mapped(p, &slot->batch) ? process_mapped_batch(p, slot) :
					       process_batch(worker, slot);

	return ret ? ret : load_report_progress(p, &slot->batch);
}

/* Caller holds the order lock. */
static int read_in_order(struct load_pipeline *p, struct load_slot *slot)
{
	const struct read_batch *b = &slot->batch;
	int ret = 0;

	if (b->source == p->last_source && b->start - p->last_end <= MAX_SEQUENTIAL_GAP)
		ret = load_read_and_discard(slot, p->last_end, b->start - p->last_end);
	p->last_source = b->source;
	p->last_end = b->start + b->size;
	if (ret)
		return ret;
	return is_mapped(p, b) ? load_read_and_discard(slot, b->start, b->size) :
				 load_read_more(p, slot);
}

/* Takes a batch, and starts to read it. Returns 1, 0 if none is left, or a negative errno. */
static int begin_batch(struct load_worker *worker, struct load_slot *slot)
{
	struct load_pipeline *p = worker->p;
	int ret = transfer_wait(&slot->transfer, p->queue);

	if (ret)
		return ret;
	slot->input_used = slot->output_used = slot->nr_read = 0;
	if (p->mode == READ_SEQUENTIAL) {
		pthread_mutex_lock(&p->order_lock);
		if (load_take_batch(p, &slot->batch))
			ret = read_in_order(p, slot) ?: 1;
		pthread_mutex_unlock(&p->order_lock);
		return ret;
	}
	if (!load_take_batch(p, &slot->batch))
		return 0;
	load_prefetch(p, &slot->batch);
	load_begin_direct(p, slot, worker->ring);
	return 1;
}

/* The slots are used in turn. One that is not being read or processed is being uploaded. */
static void run_batches(struct load_worker *worker)
{
	struct load_pipeline *p = worker->p;
	size_t begun = 0, finished = 0;
	struct load_slot *slot;
	bool more = true;
	int ret = 0;

	while (ret >= 0 && (more || finished < begun)) {
		if (more && begun - finished < p->nr_reads) {
			slot = &worker->slots[begun % p->nr_slots];
			ret = begin_batch(worker, slot);
			more = ret > 0;
			begun += more;
		} else {
			slot = &worker->slots[finished++ % p->nr_slots];
			ret = finish_batch(worker, slot);
		}
	}
	if (ret < 0)
		load_fail(p, &slot->batch, ret);
}

static void slot_init(const struct load_pipeline *p, struct load_slot *slot, size_t offset)
{
	memset(slot, 0, offsetof(struct load_slot, batch));
	slot->direct_fd = -1;
	if (!p->staging)
		return;
	slot->input = p->staging + offset;
	slot->output = slot->input + p->request_size;
}

/* Waits until neither the disk nor the GPU uses the slot's memory, or the targets'. */
static void slot_release(struct load_worker *worker, struct load_slot *slot)
{
	int ret = transfer_wait(&slot->transfer, worker->p->queue);

	if (ret)
		load_fail(worker->p, &slot->batch, ret);
	if (slot->direct_fd >= 0) {
		io_ring_wait(worker->ring, &slot->request);
		slot->batch.source->ops->put_direct(slot->batch.source, false);
	}
	if (!worker->p->staging)
		free(slot->input);
	free(slot->copies.at);
	free(slot->casts.at);
	free(slot->transfer.commands.at);
}

int load_run_worker(void *pipeline, size_t number)
{
	struct load_pipeline *p = pipeline;
	const struct source_load load = { load_poll, p };
	struct load_worker worker = { p, .slots = malloc(p->nr_slots * sizeof(struct load_slot)) };

	if (!worker.slots)
		return no_memory();
	for (size_t i = 0; i < p->nr_slots; i++)
		slot_init(p, &worker.slots[i], number * p->worker_bytes + i * p->slot_bytes);
	if (p->nr_reads > 1)
		worker.ring = io_ring_create(p->nr_reads);

	source_set_load(&load);
	run_batches(&worker);
	source_set_load(NULL);
	for (size_t i = 0; i < p->nr_slots; i++)
		slot_release(&worker, &worker.slots[i]);
	io_ring_destroy(worker.ring);
	free(worker.scratch);
	free(worker.slots);
	return 0;
}
