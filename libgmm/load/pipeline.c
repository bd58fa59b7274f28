// SPDX-License-Identifier: MIT
/* Sets the pipeline up, and deals the stretches out. */
#include "core/limits.h"
#include "load/worker.h"
#include "alloc/alloc.h"

/*
 * Leaves room for direct I/O to round both ends. With less than a huge page, two
 * lanes would fault on the same one at once, and each would clear its own.
 */
#define STRETCH_SIZE (SLOT_SIZE - 2 * DIRECT_ALIGN)
/* Reads in flight for cold data. That many readers of the page cache also outrun PCIe. */
#define DEEP_LANES 8
#define MAX_LANES 32
#define PROBES 16

static struct piece piece_at(const struct target *t, uint64_t offset)
{
	return (struct piece){ t, offset, min_u64(CHUNK_SIZE, entry_bytes(t->entry) - offset) };
}

/* The start of the first chunk from @offset on that the cut takes anything of. */
static uint64_t next_needed(const struct cut *cut, uint64_t offset)
{
	uint64_t run = offset - offset % cut->period + cut->start;

	if (!cut->size)
		return UINT64_MAX;
	if (run + cut->size <= offset)
		run += cut->period;
	return run < offset ? offset : align_down(run, CHUNK_SIZE);
}

static uint64_t file_offset(const struct piece *piece)
{
	return piece->target->entry->shard->data_start + piece->target->entry->begin +
	       piece->offset;
}

/* Under the lock. Moves to the next chunk that is needed, without taking it. */
static bool peek_piece(struct reading *r, struct piece *piece)
{
	for (; r->next_target < r->count; r->next_target++, r->next_offset = 0) {
		const struct target *t = &r->targets[r->next_target];

		r->next_offset = next_needed(&t->cut, r->next_offset);
		if (r->next_offset < entry_bytes(t->entry)) {
			*piece = piece_at(t, r->next_offset);
			if (cut_before(&t->cut, piece->offset + piece->size) >
			    cut_before(&t->cut, piece->offset))
				return true;
		}
	}
	return false;
}

bool take_stretch(struct reading *r, struct stretch *s)
{
	uint64_t output = 0, offset;
	struct piece piece;

	s->count = s->size = 0;
	pthread_mutex_lock(&r->lock);
	while (!r->stopped && s->count < MAX_PIECES && peek_piece(r, &piece)) {
		if (!s->count) {
			s->shard = piece.target->entry->shard;
			s->start = file_offset(&piece);
		}
		if (piece.target->on_gpu)
			output += align_up(piece_output(&piece, &offset), sizeof(uint64_t));
		if (piece.target->entry->shard != s->shard ||
		    file_offset(&piece) != s->start + s->size ||
		    s->size + piece.size > STRETCH_SIZE || output > SLOT_SIZE)
			break;
		s->pieces[s->count++] = piece;
		s->size += piece.size;
		r->next_offset += CHUNK_SIZE;
	}
	pthread_mutex_unlock(&r->lock);
	return s->count;
}

void stop_reading(struct reading *r)
{
	pthread_mutex_lock(&r->lock);
	r->stopped = true;
	pthread_mutex_unlock(&r->lock);
}

int report_progress(struct reading *r, uint64_t bytes)
{
	bool cancel;

	if (!r->opts->progress)
		return 0;
	pthread_mutex_lock(&r->lock);
	r->done += bytes;
	cancel = !r->stopped && r->opts->progress(r->opts->progress_arg, r->done, r->total);
	r->stopped |= cancel;
	pthread_mutex_unlock(&r->lock);
	return cancel ? fail(-ECANCELED, "cancelled") : 0;
}

static uint64_t bytes_needed(struct reading *r)
{
	struct piece piece;
	uint64_t bytes = 0;

	for (; peek_piece(r, &piece); r->next_offset += CHUNK_SIZE)
		bytes += piece.size;
	return bytes;
}

static bool any_cold(const struct reading *r, uint64_t bytes)
{
	uint64_t passed = 0, probe = 0;

	for (size_t i = 0; i < r->count && bytes > SLOT_SIZE; i++) {
		const struct entry *entry = r->targets[i].entry;

		for (passed += entry_bytes(entry); probe < passed; probe += bytes / PROBES)
			if (probe_warmth(entry->shard, entry->shard->data_start + entry->begin,
					 entry_bytes(entry)) != WARM)
				return true;
	}
	return false;
}

/* Lanes that wait for a device are no use as the context's workers, of which there may be two. */
static int run_lanes(struct reading *r, size_t lanes)
{
	struct workers *workers = r->gmm->workers;
	int ret = lanes > workers_count(workers) ? workers_create(lanes, &workers) : 0;

	if (ret)
		return ret;
	r->next_target = r->next_offset = 0;
	ret = workers_run(workers, lanes, run_lane, r);
	if (workers != r->gmm->workers)
		workers_destroy(workers);
	return ret;
}

static int run_on_host(struct reading *r, size_t lanes)
{
	struct host_layout layout = { .align = huge_page_size(), .dontfork = true };
	int ret;

	r->slot_bytes = SLOT_SIZE;
	r->lane_bytes = SLOT_SIZE + CHUNK_SIZE;
	layout.size = lanes * r->lane_bytes;
	ret = host_map(r->gmm->device, &layout, (void **)&r->ring);
	if (ret)
		return ret;
	ret = run_lanes(r, lanes);
	host_unmap(r->ring, layout.size, 0);
	return ret;
}

/* The ring is allocated before the lanes start, since that can wait for work that needs them. */
static int run_to_gpu(struct reading *r, size_t lanes, bool converts)
{
	struct device *device = r->gmm->device;
	struct block *ring;
	int ret;

	r->slot_bytes = converts ? 2 * SLOT_SIZE : SLOT_SIZE;
	r->lane_bytes = 2 * r->slot_bytes + CHUNK_SIZE;
	while ((ret = block_alloc(r->gmm, GMM_HOST, lanes * r->lane_bytes + DIRECT_ALIGN, &ring)) ==
		       -ENOMEM &&
	       lanes > 1)
		lanes /= 2;
	if (ret)
		return fail_in(ret, "cannot allocate %zu bytes of host memory to stage the copies",
			       r->lane_bytes + DIRECT_ALIGN);
	r->ring = ring->addr + (-(uintptr_t)ring->addr & (DIRECT_ALIGN - 1));
	r->ring_memory = block_memory(ring);

	ret = device->queues->create(device, &r->queue);
	if (!ret) {
		ret = run_lanes(r, lanes);
		device->queues->destroy(r->queue);
	}
	pool_free(r->gmm->pools[GMM_HOST], ring);
	return ret;
}

static int check_unchanged(const struct reading *r)
{
	for (size_t i = 0; i < r->count; i++) {
		const struct shard *shard = r->targets[i].entry->shard;
		int ret = i && shard == r->targets[i - 1].entry->shard ?
				  0 :
				  shard_check_unchanged(shard);

		if (ret)
			return fail_in(ret, "%s", shard->path);
	}
	return 0;
}

static int run_pass(struct reading *r, uint64_t bytes, bool deliver)
{
	size_t lanes = min_u64(workers_count(r->gmm->workers), MAX_LANES);
	bool gpu = false, converts = false;
	int ret;

	for (const struct target *t = r->targets; deliver && t < r->targets + r->count; t++) {
		gpu |= t->on_gpu;
		converts |=
			t->on_gpu && (t->dtype != t->entry->dtype || t->cut.size != t->cut.period);
	}
	r->deliver = deliver;
	r->cold = any_cold(r, bytes);
	if (r->cold || (gpu && lanes > DEEP_LANES))
		lanes = DEEP_LANES;
	lanes = min_u64(lanes, div_up(bytes, STRETCH_SIZE));

	ret = gpu ? run_to_gpu(r, lanes, converts) : run_on_host(r, lanes);
	/* A writer is the better explanation of a checksum that does not match. */
	if (!ret || (ret == -EBADMSG && !(r->opts->flags & GMM_LOAD_NO_VERIFY)))
		return check_unchanged(r) ?: ret;
	return ret;
}

static int by_position(const void *left, const void *right)
{
	const struct target *a = left, *b = right;

	if (a->entry != b->entry)
		return compare(a->entry->index, b->entry->index);
	return compare(a->cut.start, b->cut.start);
}

static void sort_targets(struct target *targets, size_t count)
{
	for (size_t i = 1; i < count; i++) {
		if (by_position(&targets[i - 1], &targets[i]) > 0) {
			qsort(targets, count, sizeof(*targets), by_position);
			return;
		}
	}
}

int read_targets(struct gmm *gmm, struct target *targets, size_t count,
		 const struct gmm_load_opts *opts, bool *wrote)
{
	struct reading r = { gmm, opts, targets, count, .lock = PTHREAD_MUTEX_INITIALIZER };
	bool deliver = count && targets->dst;
	bool verify = !deliver || (opts->flags & GMM_LOAD_VERIFY_FIRST);
	uint64_t bytes;
	int ret;

	sort_targets(targets, count);
	bytes = bytes_needed(&r);
	r.total = (verify + deliver) * bytes;
	if (!bytes)
		return report_progress(&r, 0);
	ret = check_unchanged(&r);
	if (!ret && verify)
		ret = run_pass(&r, bytes, false);
	if (ret || !deliver)
		return ret;
	*wrote = true;
	return run_pass(&r, bytes, true);
}
