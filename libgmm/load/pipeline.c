// SPDX-License-Identifier: MIT
/* Sets up the load pipeline: its threads, its depth and its staging memory. */
#include "core/limits.h"
#include "io/threads.h"
#include "load/worker.h"

#define MAX_WORKERS 64
/*
 * Cold reads in flight. A faster array needs more of them, and also more threads to take its data,
 * so the depth follows the threads: 32 keep 512 MiB in flight, which is 10 ms at 50 GB/s.
 */
#define MIN_DEPTH 16
#define DEPTH_PER_THREAD 4
/* One reads while the other verifies, and a third absorbs the jitter. */
#define SEQUENTIAL_WORKERS 3
/* What a system call costs in bytes copied, and a request to a disk in bytes read. */
#define WARM_GAP (16 * KIB)
#define COLD_GAP (64 * KIB)
/* The least request that is worth a round trip. */
#define MIN_REMOTE_REQUEST (2 * MIB)
#define MAX_REMOTE_STAGING (256 * MIB)
/* A load with fewer small tensors than this takes no device memory to scatter them. */
#define MIN_SMALL_TENSORS 16

static int run_workers(struct load_pipeline *p)
{
	int ret;

	p->next_target = p->next_offset = 0;
	ret = io_run_threads(p->gmm->workers, p->nr_workers, load_run_worker, p);
	return error_restore(&p->error) ?: ret;
}

static int run_on_host(struct load_pipeline *p)
{
	struct host_layout layout = { .dontfork = true };
	int ret;

	p->staging = NULL;
	p->slot_bytes = CHUNK_SIZE + BATCH_PADDING;
	if (p->mode == READ_WARM)
		return run_workers(p);

	p->slot_bytes = p->request_size;
	p->worker_bytes = p->nr_slots * p->slot_bytes;
	layout.size = p->nr_workers * p->worker_bytes;
	layout.align = p->unread < MIB ? page_size() : limits_huge_page_size();
	ret = host_map(p->gmm->device, &layout, (void **)&p->staging);
	if (ret)
		return ret;
	ret = run_workers(p);
	host_unmap(p->staging, layout.size, 0);
	return ret;
}

/* Returns NULL if a load does without, as it can when the GPU is full or has no kernels. */
static struct block *alloc_scatter(struct load_pipeline *p)
{
	struct block *block;
	size_t small = 0;

	for (const struct read_target *t = p->targets; t < p->targets + p->count; t++)
		small += t->on_gpu && load_output_before(t, t->entry->size) < CHUNK_SIZE;
	if (small < MIN_SMALL_TENSORS || !p->gmm->device->put ||
	    alloc_block(p->gmm, GMM_DEVICE, p->slot_bytes, &block))
		return NULL;
	return block;
}

static int alloc_pinned(struct load_pipeline *p, struct block **out)
{
	for (;;) {
		int ret;

		p->worker_bytes = p->nr_slots * p->slot_bytes;
		ret = transfer_alloc_staging(p->gmm, GMM_HOST, p->worker_bytes, DIRECT_ALIGN,
					     &p->nr_workers, out);
		if (ret != -ENOMEM || p->nr_slots == 1)
			return ret;
		p->nr_slots /= 2;
		p->nr_reads = min_u64(p->nr_reads, p->nr_slots);
	}
}

static int run_to_gpu(struct load_pipeline *p, bool converts)
{
	struct device *device = p->gmm->device;
	struct block *staging, *scatter;
	int ret;

	p->slot_bytes = converts ? 2 * p->request_size : p->request_size;
	ret = alloc_pinned(p, &staging);
	if (ret)
		return ret;
	p->staging = staging->addr + (-(uintptr_t)staging->addr & (DIRECT_ALIGN - 1));
	p->staging_memory = block_memory(staging);
	scatter = alloc_scatter(p);
	p->scatter = scatter ? scatter->addr : NULL;

	ret = device->queues->create(device, &p->queue);
	if (!ret) {
		ret = run_workers(p);
		device->queues->destroy(p->queue);
	}
	if (scatter)
		pool_free(p->gmm->pools[GMM_DEVICE], scatter);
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

static bool has_io_uring(void)
{
	struct io_ring *ring = io_ring_create(1);
	bool created = ring;

	io_ring_destroy(ring);
	return created;
}

/* Each of these takes a round trip, however few bytes it has. */
static uint64_t count_remote_runs(const struct load_pipeline *p)
{
	uint64_t runs = 1 + p->count / BATCH_CHUNKS;

	for (const struct read_target *t = p->targets + 1; t < p->targets + p->count; t++) {
		const struct entry *last = t[-1].entry;

		runs += t->entry->shard != last->shard ||
			t->entry->offset + t->slice.start >
				last->offset + last->size - t[-1].slice.period + t[-1].slice.start +
					t[-1].slice.size + p->max_gap;
	}
	return runs;
}

/* Gaps that are skipped end a cold batch, so it can have many more than its bytes would fill. */
static uint64_t count_batches(const struct load_pipeline *p)
{
	uint64_t batches = div_up(p->unread, p->request_size - BATCH_PADDING), runs = 0;

	if (p->mode == READ_WARM)
		return batches;
	for (const struct read_target *t = p->targets; t < p->targets + p->count; t++)
		if (t->slice.period - t->slice.size > p->max_gap)
			runs += t->entry->size / t->slice.period;
	if (p->mode == READ_REMOTE)
		batches += count_remote_runs(p) - 1;
	return max_u64(batches, runs);
}

static void choose_depth(struct load_pipeline *p, size_t source_depth, bool gpu)
{
	const size_t threads = min_u64(workers_count(p->gmm->workers), MAX_WORKERS);
	const uint64_t batches = count_batches(p);
	size_t depth = max_u64(MIN_DEPTH, DEPTH_PER_THREAD * threads);

	if (p->mode == READ_REMOTE)
		depth = source_depth;
	depth = min_u64(min_u64(depth, source_depth), batches);
	p->nr_workers = min_u64(threads, batches);
	p->nr_reads = 1;
	if (p->mode == READ_WARM && !gpu)
		p->nr_workers = min_u64(threads, max_u64(p->unread / MIN_BATCH, 1));
	else if (p->mode == READ_SEQUENTIAL)
		p->nr_workers = min_u64(SEQUENTIAL_WORKERS, batches);
	else if (p->mode == READ_DIRECT && depth > p->nr_workers && has_io_uring())
		p->nr_reads = div_up(depth, p->nr_workers ?: 1);
	else if (p->mode != READ_WARM)
		p->nr_workers = depth;

	/* One more slot is uploaded meanwhile, unless there are spare threads to overlap that. */
	p->nr_slots = p->nr_reads +
		      (gpu && p->nr_workers <= threads && batches > p->nr_workers * p->nr_reads);
}

/* Makes the requests small enough to use every connection, and to bound the staging memory. */
static void size_remote_requests(struct load_pipeline *p, size_t depth)
{
	const uint64_t share = min_u64(p->unread, MAX_REMOTE_STAGING) / depth;

	p->request_size =
		min_u64(p->request_size, align_up(max_u64(share, MIN_REMOTE_REQUEST), MIB));
}

static int run_pass(struct load_pipeline *p, bool deliver)
{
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
	p->mode = load_choose_mode(p);
	p->max_gap = p->mode == READ_WARM ? WARM_GAP : COLD_GAP;
	if (p->mode == READ_REMOTE)
		p->max_gap = REMOTE_GAP;
	p->unread = load_bytes_needed(p, p->max_gap);
	if (p->mode == READ_REMOTE)
		size_remote_requests(p, depth);
	choose_depth(p, depth, gpu);

	ret = gpu ? run_to_gpu(p, converts) : run_on_host(p);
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
	struct load_pipeline p = { gmm,
				   opts,
				   targets,
				   count,
				   .submit_lock = PTHREAD_MUTEX_INITIALIZER,
				   .order_lock = PTHREAD_MUTEX_INITIALIZER,
				   .lock = PTHREAD_MUTEX_INITIALIZER };
	bool deliver = count && targets->dst;
	bool verify = !deliver || (opts->flags & GMM_LOAD_VERIFY_FIRST);
	uint64_t bytes;
	int ret;

	sort_targets(targets, count);
	bytes = load_bytes_needed(&p, 0);
	p.total = (verify + deliver) * bytes;
	if (!bytes)
		return load_report_progress(&p, NULL);
	ret = check_unchanged(&p);
	if (!ret && verify)
		ret = run_pass(&p, false);
	if (ret || !deliver)
		return ret;
	*wrote = true;
	return run_pass(&p, true);
}
