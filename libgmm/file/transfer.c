// SPDX-License-Identifier: MIT
/*
 * The file is cut into *chunks*, whatever the tensors' sizes, and each worker is
 * a *lane* that takes one chunk after another. Host memory is read and written
 * in place. A GPU's bytes pass through a ring of pinned *slots*, two to a lane:
 * the GPU copies one while the lane does the I/O of the other.
 */
#include "core/vec.h"
#include "file/io.h"
#include "file/transfer.h"
#include "storage/alloc.h"

#undef CHUNK_SIZE
#define CHUNK_SIZE (4 * MIB)
/* Bounds the ring, at 64 MiB. That many readers of the page cache outrun PCIe. */
#define GPU_LANES 8
#define IOV_BATCH 256

struct transfer {
	struct gmm *gmm;
	struct queue *queue; /* NULL if nothing is on a GPU */
	int fd;
	bool write;
	const struct extent *extents;
	size_t count;
	uint64_t end;
	struct block *ring;
	_Atomic uint64_t next; /* the file offset of the first chunk that no lane has taken */
};

struct slot {
	uint64_t start, end; /* the chunk */
	const struct extent *first;
	char *buffer;
	VEC(struct command) copies;
	struct batch batch;
	uint64_t ticket;
};

static bool take_chunk(struct transfer *t, struct slot *slot)
{
	size_t low = 0, high = t->count - 1;

	slot->start = atomic_fetch_add(&t->next, CHUNK_SIZE);
	if (slot->start >= t->end)
		return false;
	slot->end = min_u64(slot->start + CHUNK_SIZE, t->end);

	while (low < high) {
		size_t middle = (low + high) / 2;

		if (t->extents[middle].offset + t->extents[middle].size > slot->start)
			high = middle;
		else
			low = middle + 1;
	}
	slot->first = &t->extents[low];
	return true;
}

/* The part of @extent that lies in the slot's chunk. False behind the chunk. */
static bool clip(const struct transfer *t, const struct slot *slot, const struct extent *extent,
		 struct extent *part)
{
	if (extent == t->extents + t->count || extent->offset >= slot->end)
		return false;
	*part = *extent;
	part->offset = max_u64(extent->offset, slot->start);
	part->size = min_u64(extent->offset + extent->size, slot->end) - part->offset;
	part->addr += part->offset - extent->offset;
	return true;
}

static char *staged(const struct slot *slot, const struct extent *part)
{
	return slot->buffer + (part->offset - slot->start);
}

static int move_file(struct transfer *t, const struct slot *slot)
{
	struct iovec iov[IOV_BATCH];
	uint64_t offset = slot->start;
	int count = 0, ret = 0;
	struct extent part;

	for (const struct extent *e = slot->first; !ret && clip(t, slot, e, &part); e++) {
		iov[count++] =
			(struct iovec){ part.on_gpu ? staged(slot, &part) : part.addr, part.size };
		if (count == IOV_BATCH) {
			ret = io_move(t->fd, t->write, iov, count, offset);
			offset = part.offset + part.size;
			count = 0;
		}
	}
	return ret ? ret : io_move(t->fd, t->write, iov, count, offset);
}

static int start_copies(struct transfer *t, struct slot *slot)
{
	struct device *device = t->gmm->device;
	struct extent part;
	int ret = 0;

	slot->copies.count = 0;
	for (const struct extent *e = slot->first; !ret && clip(t, slot, e, &part); e++) {
		struct command c = { COMMAND_COPY, part.size };

		if (!part.on_gpu || !part.size)
			continue;
		c.dst = t->write ? staged(slot, &part) : part.addr;
		c.src = t->write ? part.addr : staged(slot, &part);
		c.copy.dst = t->write ? block_memory(t->ring) : MEMORY_DEVICE;
		c.copy.src = t->write ? MEMORY_DEVICE : block_memory(t->ring);
		ret = vec_push(&slot->copies, c);
	}
	if (ret || !slot->copies.count)
		return ret;

	slot->batch = (struct batch){ slot->copies.at, slot->copies.count };
	ret = device_prepare(device, &slot->batch, t->queue);
	if (!ret)
		ret = device->ops->submit(t->queue, &slot->batch, &slot->ticket);
	/* Asking now marks this point in the queue, so the later wait covers no later copy. */
	if (!ret)
		ret = device->ops->poll(t->queue, slot->ticket);
	return ret < 0 ? ret : 0;
}

static int finish_copies(struct transfer *t, struct slot *slot)
{
	int ret = slot->ticket ? t->gmm->device->ops->wait(t->queue, slot->ticket) : 0;

	device_unprepare(t->gmm->device, &slot->batch);
	slot->ticket = 0;
	return ret;
}

static int start_chunk(struct transfer *t, struct slot *slot)
{
	int ret = 0;

	if (!t->write)
		ret = move_file(t, slot);
	return ret ? ret : start_copies(t, slot);
}

static int finish_chunk(struct transfer *t, struct slot *slot)
{
	int ret = finish_copies(t, slot);

	return ret || !t->write ? ret : move_file(t, slot);
}

static int run_ring(struct transfer *t, struct slot *slots)
{
	struct slot *previous = NULL;
	int ret = 0;

	for (size_t turn = 0; !ret; turn++) {
		struct slot *slot = &slots[turn % 2];

		if (!take_chunk(t, slot))
			return previous ? finish_chunk(t, previous) : 0;
		ret = start_chunk(t, slot);
		if (!ret && previous)
			ret = finish_chunk(t, previous);
		previous = slot;
	}
	return ret;
}

static int run_lane(void *arg, size_t lane)
{
	struct transfer *t = arg;
	struct slot slots[2] = {};
	int ret = 0;

	if (t->queue) {
		for (size_t i = 0; i < ARRAY_SIZE(slots); i++)
			slots[i].buffer = t->ring->addr + (2 * lane + i) * CHUNK_SIZE;
		ret = run_ring(t, slots);
	}
	while (!t->queue && !ret && take_chunk(t, slots))
		ret = move_file(t, slots);
	if (ret)
		t->next = t->end;

	for (size_t i = 0; i < ARRAY_SIZE(slots); i++) {
		finish_copies(t, &slots[i]);
		free(slots[i].copies.at);
	}
	return ret;
}

/* The ring is allocated here, since that can wait for work that needs the workers. */
static int transfer_staged(struct transfer *t, size_t lanes)
{
	struct device *device = t->gmm->device;
	int ret;

	while ((ret = block_alloc(t->gmm, GMM_HOST, 2 * lanes * CHUNK_SIZE, &t->ring)) == -ENOMEM &&
	       lanes > 1)
		lanes /= 2;
	if (ret)
		return fail_in(ret, "cannot allocate %zu bytes of host memory to stage the copies",
			       2 * lanes * CHUNK_SIZE);
	ret = device->ops->queue_create(device, &t->queue);
	if (!ret) {
		ret = workers_run(t->gmm->workers, lanes, run_lane, t);
		device->ops->queue_destroy(t->queue);
	}
	pool_free(t->gmm->pools[GMM_HOST], t->ring);
	return ret;
}

int transfer(struct gmm *gmm, int fd, bool write, const struct extent *extents, size_t count)
{
	struct transfer t = { gmm, .fd = fd, .write = write, .extents = extents, .count = count };
	size_t lanes = workers_count(gmm->workers);
	bool gpu = false;

	if (!count)
		return 0;
	t.next = extents[0].offset;
	t.end = extents[count - 1].offset + extents[count - 1].size;

	for (size_t i = 0; i < count; i++)
		gpu |= extents[i].on_gpu;
	lanes = min_u64(lanes, div_up(t.end - t.next, CHUNK_SIZE));
	if (gpu && lanes)
		return transfer_staged(&t, min_u64(lanes, GPU_LANES));
	return workers_run(gmm->workers, lanes, run_lane, &t);
}
