// SPDX-License-Identifier: MIT
/*
 * Each worker is a *lane* that fills one *slot* after another with whole chunks,
 * whatever the tensors' sizes. A slot is hashed and written from the lane's own
 * copy, so the checksums fit the file even if the application writes meanwhile.
 * With a GPU a lane has two pinned slots: one fills while the other is written.
 */
#include <fcntl.h>
#include <string.h>

#include "save/pipeline.h"
#include "checkpoint/safetensors/format.h"
#include "io/io.h"
#include "alloc/alloc.h"

/*
 * Writes to a file take turns, and smaller ones get smaller folios, which cost a fifth
 * more. Larger ones would leave the CPU's cache. The second size keeps PCIe busy.
 */
#define HOST_SLOT (2 * MIB)
#define GPU_SLOT (4 * MIB)
/* Bounds the ring, at 64 MiB. More writers only queue for the file's lock. */
#define MAX_LANES 8
#define WRITE_BACK_STEP (8 * MIB)

/* Where in the runs, and where in the sink. */
struct cursor {
	const struct run *run;
	uint64_t within, offset;
};

struct pipeline {
	struct gmm *gmm;
	const struct sink *sink;
	uint64_t start, end, slot_size;
	bool direct; /* the slots lie in the sink's memory */

	struct queue *queue; /* NULL if nothing is on a GPU */
	struct block *ring;
	struct block *scratch; /* on the GPU, where strided tensors become dense */

	pthread_mutex_t lock; /* guards the rest, and the tally */
	struct cursor next;
	bool stopped;
};

struct slot {
	struct cursor start;
	uint64_t size;
	char *buffer, *scratch;
	VEC(struct command) commands;
	VEC(struct cast) casts;
	struct batch batch;
	uint64_t ticket;
};

static int tally_add(struct tally *tally, uint64_t bytes)
{
	tally->done += bytes;
	if (tally->fn && tally->fn(tally->arg, tally->done, tally->total))
		return fail(-ECANCELED, "it was cancelled");
	return 0;
}

/* Steps over the rest of a run, or as many chunks of it as fit before @end. Gives that part. */
static bool advance(struct cursor *at, uint64_t end, struct run *part)
{
	uint64_t room = end - at->offset;

	if (!room)
		return false;
	for (; at->within == at->run->size; at->run++)
		at->within = 0;

	*part = *at->run;
	part->from += at->within;
	part->size -= at->within;
	if (part->sums)
		part->sums += at->within / CHUNK_SIZE * SUM_DIGITS;
	if (part->size > room)
		part->size = align_down(room, CHUNK_SIZE);
	at->within += part->size;
	at->offset += part->size;
	return part->size;
}

#define for_each_part(part, within_slot, slot)                                                     \
	for (struct cursor at_ = (slot)->start; (within_slot) = at_.offset - (slot)->start.offset, \
			   advance(&at_, (slot)->start.offset + (slot)->size, &(part));)

static bool take(struct pipeline *p, struct slot *slot)
{
	struct run part;
	uint64_t end;

	pthread_mutex_lock(&p->lock);
	slot->start = p->next;
	end = min_u64(p->next.offset + p->slot_size, p->end);
	while (!p->stopped && advance(&p->next, end, &part))
		;
	slot->size = p->next.offset - slot->start.offset;
	pthread_mutex_unlock(&p->lock);

	if (p->direct)
		slot->buffer = p->sink->memory + slot->start.offset;
	return slot->size;
}

static int add_download(struct pipeline *p, struct slot *slot, const struct run *part, uint64_t at)
{
	struct command copy = { COMMAND_COPY, part->size, slot->buffer + at,
				.copy = { p->direct ? p->sink->kind : block_memory(p->ring),
					  MEMORY_DEVICE } };
	int ret;

	if (!part->input->ndim) {
		copy.src = part->input->addr + part->from;
		return vec_push(&slot->commands, copy);
	}
	ret = vec_reserve(&slot->casts, slot->casts.count + INPUT_CASTS);
	if (ret)
		return ret;
	slot->casts.count += input_casts(part->input, part->from, part->size, slot->scratch + at,
					 slot->casts.at + slot->casts.count);
	copy.src = slot->scratch + at;
	return vec_push(&slot->commands, copy);
}

/* Puts the casts ahead of the copies, in commands that the backend needs no memory for. */
static int add_casts(struct slot *slot)
{
	size_t added = div_up(slot->casts.count, CASTS_INLINE), copies = slot->commands.count;
	int ret = vec_reserve(&slot->commands, added + copies);

	if (ret)
		return ret;
	memmove(slot->commands.at + added, slot->commands.at, copies * sizeof(struct command));
	memset(slot->commands.at, 0, added * sizeof(struct command));
	slot->commands.count += added;
	for (size_t i = 0; i < slot->casts.count; i++) {
		struct command *command = &slot->commands.at[i / CASTS_INLINE];

		command->kind = COMMAND_CAST;
		command->count += slot->casts.at[i].count;
		if (!command->cast.nr++)
			command->cast.each = &slot->casts.at[i];
	}
	return 0;
}

static int start_downloads(struct pipeline *p, struct slot *slot)
{
	struct device *device = p->gmm->device;
	struct run part;
	uint64_t at;
	int ret = 0;

	slot->commands.count = slot->casts.count = 0;
	for_each_part(part, at, slot)
	{
		if (!ret && part.input->on_gpu)
			ret = add_download(p, slot, &part, at);
	}
	if (!ret && slot->commands.count)
		ret = add_casts(slot);
	if (ret || !slot->commands.count)
		return ret;

	slot->batch = (struct batch){ slot->commands.at, slot->commands.count };
	ret = device_prepare(device, &slot->batch, p->queue);
	if (!ret)
		ret = device->queues->submit(p->queue, &slot->batch, &slot->ticket);
	/* Asking now marks this point in the queue, so the later wait covers no later copy. */
	if (!ret)
		ret = device->queues->poll(p->queue, slot->ticket);
	return ret < 0 ? ret : 0;
}

static int finish_downloads(struct pipeline *p, struct slot *slot)
{
	int ret = slot->ticket ? p->gmm->device->queues->wait(p->queue, slot->ticket) : 0;

	device_unprepare(p->gmm->device, &slot->batch);
	slot->ticket = 0;
	return ret;
}

static int sum_part(const struct sink *sink, const struct run *part, const char *bytes)
{
	for (uint64_t at = 0; part->sums && at < part->size; at += CHUNK_SIZE) {
		char digits[SUM_DIGITS], *place = part->sums + at / CHUNK_SIZE * SUM_DIGITS;

		sum_print(digits, checksum(bytes + at, min_u64(CHUNK_SIZE, part->size - at)));
		if (sink->recheck && memcmp(place, digits, SUM_DIGITS) != 0)
			return fail(
				-EIO,
				"a tensor was written to while it was being saved; hold that back, or save asynchronously");
		memcpy(place, digits, SUM_DIGITS);
	}
	return 0;
}

/* Lags by a step, which the other lanes have then finished, so no page is written twice. */
static void write_back(int fd, uint64_t start, uint64_t end)
{
	uint64_t step = end / WRITE_BACK_STEP;

	if (step >= 2 && step != start / WRITE_BACK_STEP)
		sync_file_range(fd, (step - 2) * WRITE_BACK_STEP, WRITE_BACK_STEP,
				SYNC_FILE_RANGE_WRITE);
}

static int deliver(struct pipeline *p, const struct slot *slot)
{
	const struct sink *sink = p->sink;
	uint64_t offset = slot->start.offset;
	int ret = 0;

	if (sink->memory && !p->direct)
		memcpy(sink->memory + offset, slot->buffer, slot->size);
	if (sink->fd >= 0)
		ret = io_write(sink->fd, slot->buffer, slot->size, offset);
	if (!ret && sink->write_back)
		write_back(sink->fd, offset, offset + slot->size);
	if (ret || !sink->tally)
		return ret;
	counter_add(p->gmm->counters, GMM_COUNTER_SAVED, slot->size);
	if (!sink->tally->fn)
		return 0;

	pthread_mutex_lock(&p->lock);
	if (!p->stopped)
		ret = tally_add(sink->tally, slot->size);
	if (ret)
		p->stopped = true;
	pthread_mutex_unlock(&p->lock);
	return ret;
}

static int finish_slot(struct pipeline *p, struct slot *slot)
{
	int ret = finish_downloads(p, slot);
	struct run part;
	uint64_t at;

	for_each_part(part, at, slot)
	{
		if (ret)
			return ret;
		if (!part.input->on_gpu)
			input_read(part.input, part.from, part.size, slot->buffer + at);
		ret = sum_part(p->sink, &part, slot->buffer + at);
	}
	return ret ? ret : deliver(p, slot);
}

static int run_host_lane(struct pipeline *p)
{
	char *own = p->direct ? NULL : aligned_alloc(CACHE_LINE, p->slot_size);
	struct slot slot = { .buffer = own };
	int ret = own || p->direct ? 0 : no_memory();

	while (!ret && take(p, &slot))
		ret = finish_slot(p, &slot);
	free(own);
	return ret;
}

static int run_gpu_lane(struct pipeline *p, size_t lane)
{
	struct slot slots[2] = {}, *previous = NULL;
	int ret = 0;

	for (size_t i = 0; i < ARRAY_SIZE(slots); i++) {
		slots[i].buffer =
			p->direct ? p->sink->memory : p->ring->addr + (2 * lane + i) * p->slot_size;
		if (p->scratch)
			slots[i].scratch = p->scratch->addr + (2 * lane + i) * p->slot_size;
	}
	for (size_t turn = 0; !ret && take(p, &slots[turn % 2]); turn++) {
		ret = start_downloads(p, &slots[turn % 2]);
		if (!ret && previous)
			ret = finish_slot(p, previous);
		previous = &slots[turn % 2];
	}
	if (!ret && previous)
		ret = finish_slot(p, previous);

	for (size_t i = 0; i < ARRAY_SIZE(slots); i++) {
		finish_downloads(p, &slots[i]);
		free(slots[i].commands.at);
		free(slots[i].casts.at);
	}
	return ret;
}

static int run_lane(void *arg, size_t lane)
{
	struct pipeline *p = arg;
	int ret = p->queue ? run_gpu_lane(p, lane) : run_host_lane(p);

	if (ret) {
		pthread_mutex_lock(&p->lock);
		p->stopped = true;
		pthread_mutex_unlock(&p->lock);
	}
	return ret;
}

/* Makes do with fewer lanes if it must. */
static int alloc_slots(struct pipeline *p, enum gmm_place place, size_t *lanes, struct block **out)
{
	int ret;

	while ((ret = block_alloc(p->gmm, place, 2 * *lanes * p->slot_size, out)) == -ENOMEM &&
	       *lanes > 1)
		*lanes /= 2;
	if (ret)
		error_prefix("cannot allocate %zu bytes of %s memory to stage the copies",
			     (size_t)(2 * p->slot_size), place == GMM_HOST ? "host" : "device");
	return ret;
}

/* The slots are allocated here, since that can wait for work that needs the workers. */
static int run_with_gpu(struct pipeline *p, size_t lanes)
{
	struct device *device = p->gmm->device;
	int ret = p->direct ? 0 : alloc_slots(p, GMM_HOST, &lanes, &p->ring);

	if (!ret)
		ret = device->queues->create(device, &p->queue);
	if (!ret) {
		ret = workers_run(p->gmm->workers, lanes, run_lane, p);
		device->queues->destroy(p->queue);
	}
	if (p->ring)
		pool_free(p->gmm->pools[GMM_HOST], p->ring);
	if (p->scratch)
		pool_free(p->gmm->pools[GMM_DEVICE], p->scratch);
	return ret;
}

static bool needs_scratch(const struct run *run)
{
	return run->size && run->input->on_gpu && run->input->ndim;
}

/* Downloads all of a strided input's extent, and lets the CPU gather its elements. */
static int emit_from_download(struct gmm *gmm, const struct sink *sink, uint64_t offset,
			      struct run run)
{
	struct input copy = *run.input, whole = { copy.addr, copy.extent, .on_gpu = true };
	struct sink download = { -1, malloc(copy.extent), MEMORY_PAGEABLE };
	int ret = download.memory ? 0 : no_memory();

	copy.addr = download.memory;
	copy.on_gpu = false;
	run.input = &copy;
	if (!ret)
		ret = emit(gmm, &download, 0, &(struct run){ &whole, 0, whole.extent }, 1);
	if (!ret)
		ret = emit(gmm, sink, offset, &run, 1);
	free(download.memory);
	return ret;
}

/* A GPU that is full must not cost a checkpoint. */
static int emit_without_scratch(struct gmm *gmm, const struct sink *sink, uint64_t offset,
				const struct run *runs, size_t count)
{
	int ret = 0;

	for (size_t first = 0, end; first < count && !ret; first = end) {
		for (end = first; end < count && !needs_scratch(&runs[end]);)
			end++;
		if (end == first)
			ret = emit_from_download(gmm, sink, offset, runs[end++]);
		else
			ret = emit(gmm, sink, offset, runs + first, end - first);
		for (size_t i = first; i < end; i++)
			offset += runs[i].size;
	}
	return ret;
}

int emit(struct gmm *gmm, const struct sink *sink, uint64_t offset, const struct run *runs,
	 size_t count)
{
	struct pipeline p = { gmm,
			      sink,
			      offset,
			      offset,
			      .lock = PTHREAD_MUTEX_INITIALIZER,
			      .next = { runs, 0, offset } };
	size_t lanes = workers_count(gmm->workers);
	bool gpu = false, strided = false;
	int ret;

	for (const struct run *run = runs; run < runs + count; run++) {
		p.end += run->size;
		gpu |= run->size && run->input->on_gpu;
		strided |= needs_scratch(run);
	}
	if (p.end == p.start)
		return 0;
	p.slot_size = min_u64(gpu ? GPU_SLOT : HOST_SLOT, align_up(p.end - p.start, CACHE_LINE));
	/* Casts need their elements aligned, and a GPU's copies are fast only to pinned memory. */
	p.direct = sink->memory && !((uintptr_t)(sink->memory + offset) % sizeof(uint64_t)) &&
		   (!gpu || sink->kind == MEMORY_PINNED);

	if (sink->background)
		lanes = div_up(lanes, 2);
	if (gpu || sink->fd >= 0)
		lanes = min_u64(lanes, sink->sequential ? 1 : MAX_LANES);
	lanes = min_u64(lanes, div_up(p.end - p.start, p.slot_size));
	if (!gpu)
		return workers_run(gmm->workers, lanes, run_lane, &p);
	ret = strided ? alloc_slots(&p, GMM_DEVICE, &lanes, &p.scratch) : 0;
	if (ret == -ENOMEM)
		return emit_without_scratch(gmm, sink, offset, runs, count);
	return ret ? ret : run_with_gpu(&p, lanes);
}
