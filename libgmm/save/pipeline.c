// SPDX-License-Identifier: MIT
/*
 * Each worker fills one staging buffer after another with whole chunks, whatever the tensors'
 * sizes. The buffer is what is hashed and written, so the checksums match the file even if the
 * application writes to a tensor meanwhile.
 */
#include <fcntl.h>
#include <string.h>

#include "save/pipeline.h"
#include "checkpoint/safetensors/format.h"
#include "core/limits.h"
#include "io/io.h"
#include "io/threads.h"
#include "io/transfer.h"
#include "save/direct.h"

/*
 * Writes to a file are serialised, and smaller ones get smaller folios, which cost a fifth more.
 * Larger ones would not fit the CPU's cache. The GPU's size keeps PCIe busy.
 */
#define HOST_BUFFER (2 * MIB)
#define GPU_BUFFER (4 * MIB)
/* Limits the staging memory to 64 MiB. More writers would only wait for the file's lock. */
#define MAX_WORKERS 8
/* Direct writes take no lock, and mostly wait: some threads hash while the others' are in flight. */
#define DIRECT_BUFFER (4 * MIB)
#define DIRECT_WORKERS 12
#define WRITE_BACK_STEP (8 * MIB)

/* A position in the extents, and the matching offset in the sink. */
struct write_cursor {
	const struct write_extent *range;
	uint64_t within, offset;
};

struct save_pipeline {
	struct gmm *gmm;
	const struct save_sink *sink;
	uint64_t start, end, buffer_size;
	bool in_place; /* the buffers are the sink's own memory */
	struct save_direct direct;

	struct queue *queue; /* NULL if nothing is on a GPU */
	struct block *staging;
	struct block *scratch; /* on the GPU, where strided tensors become dense */

	pthread_mutex_t lock; /* protects the rest, and the sink's progress */
	struct write_cursor next;
	bool stopped;
};

struct save_buffer {
	struct write_cursor start;
	uint64_t size;
	char *memory; /* of the staging buffer, which holds @data */
	char *data, *scratch;
	VEC(struct cast) casts;
	struct transfer transfer;
};

static int report_progress(struct save_progress *progress, uint64_t bytes)
{
	progress->done += bytes;
	if (progress->fn && progress->fn(progress->arg, progress->done, progress->total))
		return fail(-ECANCELED, "it was cancelled");
	return 0;
}

/* Advances over the rest of an extent, or as many chunks as fit before @end, and sets @part. */
static bool advance(struct write_cursor *at, uint64_t end, struct write_extent *part)
{
	uint64_t room = end - at->offset;

	if (!room)
		return false;
	for (; at->within == at->range->size; at->range++)
		at->within = 0;

	*part = *at->range;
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

#define for_each_part(part, within_buffer, buffer)                  \
	for (struct write_cursor at_ = (buffer)->start;             \
	     (within_buffer) = at_.offset - (buffer)->start.offset, \
				 advance(&at_, (buffer)->start.offset + (buffer)->size, &(part));)

static bool take_buffer(struct save_pipeline *p, struct save_buffer *buffer)
{
	struct write_extent part;
	uint64_t end, lead = 0;

	pthread_mutex_lock(&p->lock);
	buffer->start = p->next;
	if (p->direct.fd >= 0)
		lead = (p->next.offset - (uintptr_t)buffer->memory) % p->direct.align;
	end = min_u64(p->next.offset + p->buffer_size - lead, p->end);
	while (!p->stopped && advance(&p->next, end, &part))
		;
	buffer->size = p->next.offset - buffer->start.offset;
	pthread_mutex_unlock(&p->lock);

	buffer->data = p->in_place ? p->sink->memory + buffer->start.offset : buffer->memory + lead;
	return buffer->size;
}

static int add_download(struct save_pipeline *p, struct save_buffer *buffer,
			const struct write_extent *part, uint64_t at)
{
	struct command copy = { COMMAND_COPY, part->size, buffer->data + at,
				.copy = { p->in_place ? p->sink->kind : block_memory(p->staging),
					  MEMORY_DEVICE } };
	int ret;

	if (!part->input->ndim) {
		copy.src = part->input->addr + part->from;
		return vec_push(&buffer->transfer.commands, copy);
	}
	ret = vec_reserve(&buffer->casts, buffer->casts.count + GATHER_CASTS);
	if (ret)
		return ret;
	buffer->casts.count +=
		gather_casts(part->input, part->from, part->size, buffer->scratch + at,
			     buffer->casts.at + buffer->casts.count);
	copy.src = buffer->scratch + at;
	return vec_push(&buffer->transfer.commands, copy);
}

/* Puts the casts before the copies, in commands for which the backend allocates nothing. */
static int add_casts(struct save_buffer *buffer)
{
	size_t added = div_up(buffer->casts.count, CASTS_INLINE),
	       copies = buffer->transfer.commands.count;
	int ret = vec_reserve(&buffer->transfer.commands, added + copies);

	if (ret)
		return ret;
	memmove(buffer->transfer.commands.at + added, buffer->transfer.commands.at,
		copies * sizeof(struct command));
	memset(buffer->transfer.commands.at, 0, added * sizeof(struct command));
	buffer->transfer.commands.count += added;
	for (size_t i = 0; i < buffer->casts.count; i++) {
		struct command *command = &buffer->transfer.commands.at[i / CASTS_INLINE];

		command->kind = COMMAND_CAST;
		command->count += buffer->casts.at[i].count;
		if (!command->cast.nr++)
			command->cast.each = &buffer->casts.at[i];
	}
	return 0;
}

static int start_downloads(struct save_pipeline *p, struct save_buffer *buffer)
{
	struct write_extent part;
	uint64_t at;
	int ret = 0;

	buffer->casts.count = 0;
	for_each_part(part, at, buffer) {
		if (!ret && part.input->on_gpu)
			ret = add_download(p, buffer, &part, at);
	}
	if (!ret && buffer->transfer.commands.count)
		ret = add_casts(buffer);
	return ret ? ret : transfer_submit(&buffer->transfer, p->queue);
}

static int sum_part(const struct save_sink *sink, const struct write_extent *part,
		    const char *bytes)
{
	for (uint64_t at = 0; part->sums && at < part->size; at += CHUNK_SIZE) {
		char digits[SUM_DIGITS], *place = part->sums + at / CHUNK_SIZE * SUM_DIGITS;

		checksum_print(digits, checksum(bytes + at, min_u64(CHUNK_SIZE, part->size - at)));
		if (sink->recheck && memcmp(place, digits, SUM_DIGITS) != 0)
			return fail(
				-EIO,
				"a tensor was written to while it was being saved; wait for the save first, or save asynchronously");
		memcpy(place, digits, SUM_DIGITS);
	}
	return 0;
}

/* Lags by one step, which the other workers have finished, so no page is written twice. */
static void write_back(int fd, uint64_t start, uint64_t end)
{
	uint64_t step = end / WRITE_BACK_STEP;

	if (step >= 2 && step != start / WRITE_BACK_STEP)
		sync_file_range(fd, (step - 2) * WRITE_BACK_STEP, WRITE_BACK_STEP,
				SYNC_FILE_RANGE_WRITE);
}

static int write_buffer(struct save_pipeline *p, const struct save_buffer *buffer)
{
	const struct save_sink *sink = p->sink;
	uint64_t offset = buffer->start.offset;
	int ret = 0;

	if (sink->memory && !p->in_place)
		memcpy(sink->memory + offset, buffer->data, buffer->size);
	if (p->direct.fd >= 0)
		ret = save_direct_write(&p->direct, sink->fd, buffer->data, buffer->size, offset);
	else if (sink->fd >= 0)
		ret = io_write(sink->fd, buffer->data, buffer->size, offset);
	if (!ret && sink->write_back && (p->direct.fd < 0 || p->direct.refused))
		write_back(sink->fd, offset, offset + buffer->size);
	if (ret || !sink->progress)
		return ret;
	counter_add(p->gmm->counters, GMM_COUNTER_SAVED, buffer->size);
	if (!sink->progress->fn)
		return 0;

	pthread_mutex_lock(&p->lock);
	if (!p->stopped)
		ret = report_progress(sink->progress, buffer->size);
	if (ret)
		p->stopped = true;
	pthread_mutex_unlock(&p->lock);
	return ret;
}

static int finish_buffer(struct save_pipeline *p, struct save_buffer *buffer)
{
	int ret = transfer_wait(&buffer->transfer, p->queue);
	struct write_extent part;
	uint64_t at;

	for_each_part(part, at, buffer) {
		if (ret)
			return ret;
		if (!part.input->on_gpu)
			gather_read(part.input, part.from, part.size, buffer->data + at);
		ret = sum_part(p->sink, &part, buffer->data + at);
	}
	return ret ? ret : write_buffer(p, buffer);
}

/* Huge pages make a direct write one request to the device, and not several. */
static int run_direct_host_worker(struct save_pipeline *p)
{
	struct host_layout layout = { .size = p->buffer_size,
				      .align = limits_huge_page_size(),
				      .dontfork = true };
	struct save_buffer buffer = {};
	int ret = host_map(p->gmm->device, &layout, (void **)&buffer.memory);

	if (ret)
		return ret;
	while (!ret && take_buffer(p, &buffer))
		ret = finish_buffer(p, &buffer);
	host_unmap(buffer.memory, layout.size, 0);
	return ret;
}

static int run_host_worker(struct save_pipeline *p)
{
	char *own = p->in_place ? NULL : aligned_alloc(CACHE_LINE, p->buffer_size);
	struct save_buffer buffer = { .memory = own };
	int ret = own || p->in_place ? 0 : no_memory();

	while (!ret && take_buffer(p, &buffer))
		ret = finish_buffer(p, &buffer);
	free(own);
	return ret;
}

static int run_gpu_worker(struct save_pipeline *p, size_t worker)
{
	struct save_buffer buffers[2] = {}, *previous = NULL;
	int ret = 0;

	for (size_t i = 0; i < ARRAY_SIZE(buffers); i++) {
		if (!p->in_place)
			buffers[i].memory = p->staging->addr + (2 * worker + i) * p->buffer_size;
		if (p->scratch)
			buffers[i].scratch = p->scratch->addr + (2 * worker + i) * p->buffer_size;
	}
	for (size_t turn = 0; !ret && take_buffer(p, &buffers[turn % 2]); turn++) {
		ret = start_downloads(p, &buffers[turn % 2]);
		if (!ret && previous)
			ret = finish_buffer(p, previous);
		previous = &buffers[turn % 2];
	}
	if (!ret && previous)
		ret = finish_buffer(p, previous);

	for (size_t i = 0; i < ARRAY_SIZE(buffers); i++) {
		transfer_wait(&buffers[i].transfer, p->queue);
		free(buffers[i].transfer.commands.at);
		free(buffers[i].casts.at);
	}
	return ret;
}

static int run_worker(void *arg, size_t worker)
{
	struct save_pipeline *p = arg;
	int ret = p->queue	    ? run_gpu_worker(p, worker) :
		  p->direct.fd >= 0 ? run_direct_host_worker(p) :
				      run_host_worker(p);

	if (ret) {
		pthread_mutex_lock(&p->lock);
		p->stopped = true;
		pthread_mutex_unlock(&p->lock);
	}
	return ret;
}

static int run_with_gpu(struct save_pipeline *p, size_t nr_workers)
{
	struct device *device = p->gmm->device;
	int ret = p->in_place ? 0 :
				transfer_alloc_staging(p->gmm, GMM_HOST, 2 * p->buffer_size, 0,
						       &nr_workers, &p->staging);

	if (!ret)
		ret = device->queues->create(device, &p->queue);
	if (!ret) {
		ret = io_run_threads(p->gmm->workers, nr_workers, run_worker, p);
		device->queues->destroy(p->queue);
	}
	if (p->staging)
		pool_free(p->gmm->pools[GMM_HOST], p->staging);
	if (p->scratch)
		pool_free(p->gmm->pools[GMM_DEVICE], p->scratch);
	return ret;
}

static bool needs_scratch(const struct write_extent *range)
{
	return range->size && range->input->on_gpu && range->input->ndim;
}

/* Downloads all of a strided input's extent, and lets the CPU gather its elements. */
static int write_via_host(struct gmm *gmm, const struct save_sink *sink, uint64_t offset,
			  struct write_extent range)
{
	struct tensor_input copy = *range.input, whole = { copy.addr, copy.extent, .on_gpu = true };
	struct save_sink download = { -1, malloc(copy.extent), MEMORY_PAGEABLE };
	int ret = download.memory ? 0 : no_memory();

	copy.addr = download.memory;
	copy.on_gpu = false;
	range.input = &copy;
	if (!ret)
		ret = save_write_extents(gmm, &download, 0,
					 &(struct write_extent){ &whole, 0, whole.extent }, 1);
	if (!ret)
		ret = save_write_extents(gmm, sink, offset, &range, 1);
	free(download.memory);
	return ret;
}

/* Saving must still work when the GPU has no free memory. */
static int write_without_scratch(struct gmm *gmm, const struct save_sink *sink, uint64_t offset,
				 const struct write_extent *ranges, size_t count)
{
	int ret = 0;

	for (size_t first = 0, end; first < count && !ret; first = end) {
		for (end = first; end < count && !needs_scratch(&ranges[end]);)
			end++;
		if (end == first)
			ret = write_via_host(gmm, sink, offset, ranges[end++]);
		else
			ret = save_write_extents(gmm, sink, offset, ranges + first, end - first);
		for (size_t i = first; i < end; i++)
			offset += ranges[i].size;
	}
	return ret;
}

static size_t count_workers(const struct save_pipeline *p, bool gpu)
{
	const struct save_sink *sink = p->sink;
	size_t count = workers_count(p->gmm->workers);

	if (sink->background)
		count = div_up(count, 2);
	else if (p->direct.fd >= 0)
		count = DIRECT_WORKERS;
	if (gpu || (sink->fd >= 0 && p->direct.fd < 0))
		count = min_u64(count, sink->sequential ? 1 : MAX_WORKERS);
	return min_u64(count, div_up(p->end - p->start, p->buffer_size));
}

int save_write_extents(struct gmm *gmm, const struct save_sink *sink, uint64_t offset,
		       const struct write_extent *ranges, size_t count)
{
	struct save_pipeline p = { gmm,
				   sink,
				   offset,
				   offset,
				   .lock = PTHREAD_MUTEX_INITIALIZER,
				   .next = { ranges, 0, offset } };
	size_t nr_workers;
	bool gpu = false, strided = false;
	int ret;

	for (const struct write_extent *range = ranges; range < ranges + count; range++) {
		p.end += range->size;
		gpu |= range->size && range->input->on_gpu;
		strided |= needs_scratch(range);
	}
	if (p.end == p.start)
		return 0;
	/* A background save has too few threads to wait for the disk. */
	save_direct_open(&p.direct, sink->write_back && !sink->background ? sink->fd : -1, p.start,
			 p.end - p.start);
	p.buffer_size = gpu ? GPU_BUFFER : p.direct.fd >= 0 ? DIRECT_BUFFER : HOST_BUFFER;
	p.buffer_size = min_u64(p.buffer_size, align_up(p.end - p.start, CACHE_LINE));
	/* Casts need their elements aligned, and a GPU's copies are fast only to pinned memory. */
	p.in_place = sink->memory && !((uintptr_t)(sink->memory + offset) % sizeof(uint64_t)) &&
		     (!gpu || sink->kind == MEMORY_PINNED);

	nr_workers = count_workers(&p, gpu);
	ret = strided ? transfer_alloc_staging(gmm, GMM_DEVICE, 2 * p.buffer_size, 0, &nr_workers,
					       &p.scratch) :
			0;
	if (ret == -ENOMEM)
		ret = write_without_scratch(gmm, sink, offset, ranges, count);
	else if (!ret)
		ret = gpu ? run_with_gpu(&p, nr_workers) :
			    io_run_threads(gmm->workers, nr_workers, run_worker, &p);
	save_direct_close(&p.direct);
	return ret;
}
