// SPDX-License-Identifier: MIT
/* Sets up the load pipeline, and hands batches to its workers. */
#include "core/limits.h"
#include "load/worker.h"

#define MAX_WORKERS 32
/* This many readers of the page cache outrun PCIe. */
#define GPU_WORKERS 8
#define PROBES 16

/*
 * Leaves room for direct I/O to round both ends. With less than a huge page, two workers would
 * fault on the same one at once, and each would clear its own.
 */
static size_t batch_size(const struct load_pipeline *p)
{
	return p->request_size - 2 * DIRECT_ALIGN;
}

static struct read_chunk chunk_at(const struct read_target *t, uint64_t offset)
{
	return (struct read_chunk){ t, offset, min_u64(CHUNK_SIZE, t->entry->size - offset) };
}

/* Returns the start of the first chunk from @offset on that overlaps the slice. */
static uint64_t next_needed(const struct byte_slice *slice, uint64_t offset)
{
	uint64_t run = offset - offset % slice->period + slice->start;

	if (!slice->size)
		return UINT64_MAX;
	if (run + slice->size <= offset)
		run += slice->period;
	return run < offset ? offset : align_down(run, CHUNK_SIZE);
}

static uint64_t file_offset(const struct read_chunk *chunk)
{
	return chunk->target->entry->offset + chunk->offset;
}

/* Moves to the next chunk that is needed, without taking it. Caller holds the lock. */
static bool peek_chunk(struct load_pipeline *p, struct read_chunk *chunk)
{
	for (; p->next_target < p->count; p->next_target++, p->next_offset = 0) {
		const struct read_target *t = &p->targets[p->next_target];

		p->next_offset = next_needed(&t->slice, p->next_offset);
		if (p->next_offset < t->entry->size) {
			*chunk = chunk_at(t, p->next_offset);
			if (slice_bytes_before(&t->slice, chunk->offset + chunk->size) >
			    slice_bytes_before(&t->slice, chunk->offset))
				return true;
		}
	}
	return false;
}

bool load_take_batch(struct load_pipeline *p, struct read_batch *b)
{
	uint64_t output = 0, offset;
	struct read_chunk chunk;

	b->count = b->size = 0;
	pthread_mutex_lock(&p->lock);
	while (!p->stopped && b->count < BATCH_CHUNKS && peek_chunk(p, &chunk)) {
		if (!b->count) {
			b->source = chunk.target->entry->shard->source;
			b->start = file_offset(&chunk);
		}
		if (chunk.target->on_gpu)
			output += align_up(load_chunk_output(&chunk, &offset), sizeof(uint64_t));
		if (chunk.target->entry->shard->source != b->source ||
		    (b->count && chunk.target->mapped != b->chunks[0].target->mapped) ||
		    file_offset(&chunk) != b->start + b->size ||
		    b->size + chunk.size > batch_size(p) || output > p->request_size)
			break;
		b->chunks[b->count++] = chunk;
		b->size += chunk.size;
		p->next_offset += CHUNK_SIZE;
	}
	pthread_mutex_unlock(&p->lock);
	return b->count;
}

void load_stop(struct load_pipeline *p)
{
	pthread_mutex_lock(&p->lock);
	p->stopped = true;
	pthread_mutex_unlock(&p->lock);
}

int load_report_progress(struct load_pipeline *p, uint64_t bytes)
{
	bool cancel;

	if (!p->opts->progress)
		return 0;
	pthread_mutex_lock(&p->lock);
	p->done += bytes;
	cancel = !p->stopped && p->opts->progress(p->opts->progress_arg, p->done, p->total);
	p->stopped |= cancel;
	pthread_mutex_unlock(&p->lock);
	return cancel ? fail(-ECANCELED, "cancelled") : 0;
}

static uint64_t bytes_needed(struct load_pipeline *p)
{
	struct read_chunk chunk;
	uint64_t bytes = 0;

	for (; peek_chunk(p, &chunk); p->next_offset += CHUNK_SIZE)
		bytes += chunk.size;
	return bytes;
}

static bool any_cold(const struct load_pipeline *p, uint64_t bytes)
{
	uint64_t passed = 0, probe = 0;

	for (size_t i = 0; i < p->count && bytes > p->request_size; i++) {
		const struct entry *entry = p->targets[i].entry;
		struct source *source = entry->shard->source;

		for (passed += entry->size; probe < passed; probe += bytes / PROBES)
			if (source->ops->probe(source, entry->offset, entry->size) !=
			    RESIDENCY_WARM)
				return true;
	}
	return false;
}

/* Cold reads mostly wait, so they need more threads than the context may have. */
static int run_workers(struct load_pipeline *p, size_t nr_workers)
{
	struct workers *workers = p->gmm->workers;
	int ret = nr_workers > workers_count(workers) ? workers_create(nr_workers, &workers) : 0;

	if (ret)
		return ret;
	p->next_target = p->next_offset = 0;
	ret = workers_run(workers, nr_workers, load_run_worker, p);
	if (workers != p->gmm->workers)
		workers_destroy(workers);
	return ret;
}

static int run_on_host(struct load_pipeline *p, size_t nr_workers)
{
	struct host_layout layout = { .align = limits_huge_page_size(), .dontfork = true };
	int ret;

	p->buffer_bytes = p->request_size;
	p->worker_bytes = p->request_size + CHUNK_SIZE;
	layout.size = nr_workers * p->worker_bytes;
	ret = host_map(p->gmm->device, &layout, (void **)&p->staging);
	if (ret)
		return ret;
	ret = run_workers(p, nr_workers);
	host_unmap(p->staging, layout.size, 0);
	return ret;
}

static int run_to_gpu(struct load_pipeline *p, size_t nr_workers, bool converts)
{
	struct device *device = p->gmm->device;
	struct block *staging;
	int ret;

	p->buffer_bytes = converts ? 2 * p->request_size : p->request_size;
	p->worker_bytes = 2 * p->buffer_bytes + CHUNK_SIZE;
	ret = transfer_alloc_staging(p->gmm, GMM_HOST, p->worker_bytes, DIRECT_ALIGN, &nr_workers,
				     &staging);
	if (ret)
		return ret;
	p->staging = staging->addr + (-(uintptr_t)staging->addr & (DIRECT_ALIGN - 1));
	p->staging_memory = block_memory(staging);

	ret = device->queues->create(device, &p->queue);
	if (!ret) {
		ret = run_workers(p, nr_workers);
		device->queues->destroy(p->queue);
	}
	pool_free(p->gmm->pools[GMM_HOST], staging);
	return ret;
}

static int check_unchanged(const struct load_pipeline *p)
{
	const struct source *previous = NULL;

	for (size_t i = 0; i < p->count; i++) {
		struct source *source = p->targets[i].entry->shard->source;
		int ret = source == previous ? 0 : source->ops->check_unchanged(source);

		if (ret)
			return fail_in(ret, "%s", source->name);
		previous = source;
	}
	return 0;
}

static int run_pass(struct load_pipeline *p, uint64_t bytes, bool deliver)
{
	size_t nr_workers = min_u64(workers_count(p->gmm->workers), MAX_WORKERS);
	bool gpu = false, converts = false;
	size_t depth = 1;
	int ret;

	for (size_t i = 0; i < p->count; i++) {
		const struct source *source = p->targets[i].entry->shard->source;

		p->request_size = max_u64(p->request_size, source->request_size);
		depth = max_u64(depth, source->queue_depth);
	}
	for (const struct read_target *t = p->targets; deliver && t < p->targets + p->count; t++) {
		gpu |= t->on_gpu;
		converts |= t->on_gpu &&
			    (t->dtype != t->entry->dtype || t->slice.size != t->slice.period);
	}
	p->deliver = deliver;
	p->cold = any_cold(p, bytes);
	if (p->cold)
		nr_workers = depth;
	if (gpu)
		nr_workers = min_u64(nr_workers, GPU_WORKERS);
	nr_workers = min_u64(nr_workers, div_up(bytes, batch_size(p)));

	ret = gpu ? run_to_gpu(p, nr_workers, converts) : run_on_host(p, nr_workers);
	/* A concurrent write is the better explanation of a checksum mismatch. */
	if (!ret || (ret == -EBADMSG && !(p->opts->flags & GMM_LOAD_NO_VERIFY)))
		return check_unchanged(p) ?: ret;
	return ret;
}

static int by_position(const void *left, const void *right)
{
	const struct read_target *a = left, *b = right;

	if (a->entry != b->entry)
		return compare(a->entry->index, b->entry->index);
	return compare(a->slice.start, b->slice.start);
}

static void sort_targets(struct read_target *targets, size_t count)
{
	for (size_t i = 1; i < count; i++) {
		if (by_position(&targets[i - 1], &targets[i]) > 0) {
			qsort(targets, count, sizeof(*targets), by_position);
			return;
		}
	}
}

int load_read_targets(struct gmm *gmm, struct read_target *targets, size_t count,
		      const struct gmm_load_opts *opts, bool *wrote)
{
	struct load_pipeline p = { gmm, opts, targets, count, .lock = PTHREAD_MUTEX_INITIALIZER };
	bool deliver = count && targets->dst;
	bool verify = !deliver || (opts->flags & GMM_LOAD_VERIFY_FIRST);
	uint64_t bytes;
	int ret;

	sort_targets(targets, count);
	bytes = bytes_needed(&p);
	p.total = (verify + deliver) * bytes;
	if (!bytes)
		return load_report_progress(&p, 0);
	ret = check_unchanged(&p);
	if (!ret && verify)
		ret = run_pass(&p, bytes, false);
	if (ret || !deliver)
		return ret;
	*wrote = true;
	return run_pass(&p, bytes, true);
}
