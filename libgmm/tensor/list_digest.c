// SPDX-License-Identifier: MIT
/* gmm_list_digest(): a version of some tensors that depends only on their contents. */
#include "device/scan.h"
#include "stream/wait.h"
#include "tensor/ops.h"
#include "tensor/tensor.h"

/* The bytes of the tensors in host memory, and of those on the GPU. */
struct list_ranges {
	scan_vec by_place[2];
	bool *on_gpu; /* for each tensor */
};

static int add_tensor(struct job *job, const struct gmm_tensor *tensor, struct list_ranges *ranges,
		      size_t index)
{
	struct resolved_operand spot;
	uint64_t extent;
	int ret = tensor_extent(tensor, &extent) ?:
			  job_hold(job, tensor->id, tensor->offset, extent, &spot);

	if (ret)
		return ret;
	ranges->on_gpu[index] = storage_memory(spot.storage) == MEMORY_DEVICE;
	ret = stream_wait_contents(job->gmm, spot.storage);
	if (!ret)
		ret = job_add_read(job, spot.storage, (uintptr_t)spot.addr, extent, false);
	if (ret)
		return ret;
	return vec_push(&ranges->by_place[ranges->on_gpu[index]],
			(struct scan_range){ spot.addr, extent });
}

static uint64_t combine(const struct gmm_list *list, const struct list_ranges *ranges)
{
	uint64_t digest = 0;
	size_t next[2] = {};

	for (size_t i = 0; i < list->count; i++) {
		const struct gmm_tensor *tensor = &list->tensors[i];
		const bool on_gpu = ranges->on_gpu[i];
		const scan_vec *scanned = &ranges->by_place[on_gpu];

		digest = scan_hash(digest, tensor->dtype);
		for (uint32_t d = 0; d < tensor->ndim; d++)
			digest = scan_hash(scan_hash(digest, tensor->shape[d]),
					   tensor->shape[d] > 1 ? tensor->strides[d] : 0);
		if (next[on_gpu] < scanned->count)
			digest = scan_hash(digest + scanned->at[next[on_gpu]++].result, i);
	}
	return digest;
}

static int digest_list(struct job *job, const struct gmm_list *list, struct list_ranges *ranges)
{
	struct device *device = job->gmm->device;
	int ret = 0;

	for (size_t i = 0; i < list->count && !ret; i++)
		ret = add_tensor(job, &list->tensors[i], ranges, i);
	if (!ret)
		ret = job_check_reads(job);
	if (!ret && ranges->by_place[true].count)
		ret = stream_wait_device(job->gmm);
	for (int on_gpu = 0; on_gpu < 2 && !ret; on_gpu++)
		ret = device_scan(device, on_gpu, SCAN_DIGEST, &ranges->by_place[on_gpu]);
	if (!ret)
		ret = job_verify(job);
	return ret < 0 ? ret : 0;
}

int gmm_list_digest(struct gmm *gmm, const struct gmm_list *list, uint64_t *out)
{
	int ret = out ? context_check(gmm) : fail_null();
	struct list_ranges ranges = {};
	struct job *job = NULL;

	if (!ret)
		ret = tensor_list_check(list, false) ?: job_create(gmm, NULL, &job);
	if (ret)
		return ret;
	ranges.on_gpu = new_array(list->count, sizeof(bool));
	ret = ranges.on_gpu ? digest_list(job, list, &ranges) : no_memory();
	if (!ret)
		*out = combine(list, &ranges);
	job_put(job);
	free(ranges.by_place[0].at);
	free(ranges.by_place[1].at);
	free(ranges.on_gpu);
	return ret;
}
