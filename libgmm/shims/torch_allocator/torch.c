// SPDX-License-Identifier: MIT
/*
 * PyTorch frees a segment without waiting for the work on it, since cudaFree() would wait. Waiting
 * here would invalidate a capture. So a freed segment is declared with gmm_stream_use() on its
 * stream, and on the default stream, where graphs are usually replayed. The pool then does not
 * reuse it until both streams have passed this point.
 */
#include <errno.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "torch.h"

#define MAX_DEVICES 64

struct stream {
	struct stream *next;
	void *custream;
	struct gmm_stream *adopted;
};

struct slot {
	struct gmm *gmm;
	struct gmm_alloc_opts opts;
	struct stream *streams;
	size_t segments;
	bool retired;
	gmm_id last; /* a retired slot's last segment, from its free until the GPU is idle */
	char error[512];
};

/* One lock protects each device's slots. libgmm never calls back into this file. */
static struct gpu {
	pthread_mutex_t lock;
	struct slot *slots[GMM_TORCH_SLOTS];
	int captures; /* in the process */
} gpus[MAX_DEVICES] = { [0 ... MAX_DEVICES - 1].lock = PTHREAD_MUTEX_INITIALIZER };

/* Returns the slot with its device's lock held, or NULL without it. */
static struct slot *slot_lock(int index, int device)
{
	struct slot *slot;

	if (index < 0 || index >= GMM_TORCH_SLOTS || device < 0 || device >= MAX_DEVICES)
		return NULL;
	pthread_mutex_lock(&gpus[device].lock);
	slot = gpus[device].slots[index];
	if (!slot)
		pthread_mutex_unlock(&gpus[device].lock);
	return slot;
}

static void slot_unlock(int device)
{
	pthread_mutex_unlock(&gpus[device].lock);
}

static void slot_destroy(struct slot *slot)
{
	free((char *)slot->opts.label);
	free((char *)slot->opts.origin);
	free(slot);
}

static int slot_create(struct gmm *gmm, const struct gmm_alloc_opts *theirs, struct slot **out)
{
	struct gmm_alloc_opts opts = {};
	struct slot *slot;

	if (theirs && theirs->size < sizeof(theirs->size))
		return -EINVAL;
	for (size_t i = sizeof(opts); theirs && i < theirs->size; i++)
		if (((const char *)theirs)[i])
			return -E2BIG;
	if (theirs)
		memcpy(&opts, theirs, theirs->size < sizeof(opts) ? theirs->size : sizeof(opts));

	slot = malloc(sizeof(*slot));
	if (!slot)
		return -ENOMEM;
	*slot = (struct slot){ gmm, opts };
	slot->opts.size = sizeof(opts);
	slot->opts.place = GMM_DEVICE;
	slot->opts.stream = NULL;
	slot->opts.label = strdup(opts.label ?: "a torch.cuda.MemPool");
	slot->opts.origin = opts.origin ? strdup(opts.origin) : NULL;
	if (!slot->opts.label || (opts.origin && !slot->opts.origin)) {
		slot_destroy(slot);
		return -ENOMEM;
	}
	*out = slot;
	return 0;
}

static int ordinal_of(struct gmm *gmm)
{
	struct gmm_info info = { .size = sizeof(info) };
	int ret = gmm_query(gmm, &info);
	unsigned long ordinal;

	if (ret)
		return ret;
	if (strncmp(info.device, "cuda:", strlen("cuda:")) != 0)
		return -ENODEV;
	ordinal = strtoul(info.device + strlen("cuda:"), NULL, 10);
	return ordinal < MAX_DEVICES ? (int)ordinal : -ENODEV;
}

int gmm_torch_open(struct gmm *gmm, const struct gmm_alloc_opts *opts)
{
	int device = ordinal_of(gmm), index = 0;
	struct slot *slot;
	int ret = device < 0 ? device : slot_create(gmm, opts, &slot);

	if (ret)
		return ret;
	pthread_mutex_lock(&gpus[device].lock);
	while (index < GMM_TORCH_SLOTS && gpus[device].slots[index])
		index++;
	if (index < GMM_TORCH_SLOTS)
		gpus[device].slots[index] = slot;
	slot_unlock(device);
	if (index < GMM_TORCH_SLOTS)
		return index;
	slot_destroy(slot);
	return -EBUSY;
}

static int drop_streams(struct slot *slot)
{
	while (slot->streams) {
		struct stream *stream = slot->streams;
		int ret = gmm_stream_destroy(stream->adopted);

		if (ret)
			return ret;
		slot->streams = stream->next;
		free(stream);
	}
	return 0;
}

static void free_last_segment(struct slot *slot, int device)
{
	if (!slot || !slot->last || gpus[device].captures || gmm_device_sync(slot->gmm))
		return;
	gmm_free(slot->gmm, slot->last);
	slot->last = 0;
	slot->segments--;
}

void gmm_torch_count_captures(int change)
{
	for (int device = 0; device < MAX_DEVICES; device++) {
		pthread_mutex_lock(&gpus[device].lock);
		gpus[device].captures += change;
		for (int index = 0; index < GMM_TORCH_SLOTS; index++)
			free_last_segment(gpus[device].slots[index], device);
		slot_unlock(device);
	}
}

void gmm_torch_retire(int index, int device)
{
	struct slot *slot = slot_lock(index, device);

	if (!slot)
		return;
	slot->retired = true;
	slot_unlock(device);
}

int gmm_torch_close(int index, int device)
{
	struct slot *slot = slot_lock(index, device);
	int ret;

	if (!slot)
		return -ENOENT;
	ret = slot->segments ? -EBUSY : drop_streams(slot);
	if (!ret) {
		gpus[device].slots[index] = NULL;
		slot_destroy(slot);
	}
	slot_unlock(device);
	return ret;
}

int gmm_torch_error(int index, int device, char *buf, size_t size)
{
	struct slot *slot = slot_lock(index, device);

	if (!slot)
		return -ENOENT;
	snprintf(buf, size, "%s", slot->error);
	slot_unlock(device);
	return 0;
}

static int set_error(struct slot *slot, int ret, const char *message)
{
	snprintf(slot->error, sizeof(slot->error), "%s", message);
	return ret;
}

static int save_error(struct slot *slot, int ret)
{
	return ret ? set_error(slot, ret, gmm_last_error()) : 0;
}

/* Allocates without a stream so that, as after cudaMalloc(), no earlier work uses the memory. */
static void *segment_alloc(int index, size_t size, int device)
{
	struct slot *slot = size ? slot_lock(index, device) : NULL;
	void *addr = NULL;
	gmm_id id;

	if (!slot)
		return NULL;
	if (slot->retired) {
		set_error(slot, -EINVAL, "the pool's Arena has been dropped");
	} else if (!save_error(slot, gmm_alloc(slot->gmm, size, &slot->opts, &id))) {
		if (save_error(slot, gmm_address(slot->gmm, id, &addr)))
			gmm_free(slot->gmm, id);
		else
			slot->segments++;
	}
	slot_unlock(device);
	return addr;
}

static int record_stream(struct slot *slot, void *custream, gmm_id id)
{
	struct stream *stream = slot->streams;

	while (stream && stream->custream != custream)
		stream = stream->next;
	if (!stream) {
		struct gmm_stream *adopted;
		int ret;

		stream = malloc(sizeof(*stream));
		if (!stream)
			return set_error(slot, -ENOMEM, "out of memory");
		ret = save_error(slot, gmm_stream_adopt(slot->gmm, custream, &adopted));
		if (ret) {
			free(stream);
			return ret;
		}
		*stream = (struct stream){ slot->streams, custream, adopted };
		slot->streams = stream;
	}
	return save_error(slot, gmm_stream_use(stream->adopted, id));
}

/* A segment that cannot be declared stays allocated, since work may still need it. */
static void segment_free(int index, void *addr, int device, void *custream)
{
	struct slot *slot = addr ? slot_lock(index, device) : NULL;
	uint64_t offset;
	gmm_id id;

	if (!slot)
		return;
	if (save_error(slot, gmm_lookup(slot->gmm, addr, &id, &offset))) {
		slot->segments--;
	} else if (slot->retired && slot->segments == 1) {
		slot->last = id;
		free_last_segment(slot, device);
	} else {
		if (!record_stream(slot, custream, id) && !record_stream(slot, NULL, id))
			save_error(slot, gmm_free(slot->gmm, id));
		slot->segments--;
	}
	slot_unlock(device);
}

/* NOLINTBEGIN(bugprone-macro-parentheses): it defines functions */
#define DEFINE_SLOT(n)                                                               \
	void *gmm_torch_alloc_##n(size_t size, int device, void *custream)           \
	{                                                                            \
		return segment_alloc(n, size, device);                               \
	}                                                                            \
	void gmm_torch_free_##n(void *addr, size_t size, int device, void *custream) \
	{                                                                            \
		segment_free(n, addr, device, custream);                             \
	}
/* NOLINTEND(bugprone-macro-parentheses) */

GMM_TORCH_EACH_SLOT(DEFINE_SLOT)
