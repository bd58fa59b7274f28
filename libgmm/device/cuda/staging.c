// SPDX-License-Identifier: MIT
#include "device/cuda/memory.h"
#include "device/cuda/staging.h"

/* 64 KiB, which is a table of some 1,600 dense tensors. */
#define LEAST_SCRATCH_ORDER 16

int stage_create(struct cuda_device *dev, void **out)
{
	const struct host_layout layout = { STAGE_SIZE, STAGE_SIZE, .dontfork = true };
	struct stage *stage = calloc(1, sizeof(*stage));
	int ret;

	if (!stage)
		return no_memory();
	ret = device_map_pinned(&dev->base, layout, &stage->pinned, &stage->pinning);
	if (ret)
		free(stage);
	else
		*out = stage;
	return ret;
}

void stage_destroy(struct cuda_device *dev, void *opaque)
{
	struct stage *stage = opaque;

	if (!stage)
		return;
	for (size_t order = 0; order < ARRAY_SIZE(stage->scratch); order++)
		if (stage->scratch[order])
			cuda_free(&dev->base, stage->scratch[order]);
	if (stage->pinning == PINNING_ALLOCATED) {
		cuda_free_pinned(&dev->base, stage->pinned);
	} else {
		cuda_unpin(&dev->base, stage->pinned);
		host_unmap(stage->pinned, STAGE_SIZE, 0);
	}
	free(stage);
}

/* What has been outgrown is kept, since a free may wait for the whole device. */
int stage_scratch(struct cuda_device *dev, struct stage *stage, size_t size, char **out)
{
	unsigned int order = LEAST_SCRATCH_ORDER;
	int ret = 0;

	while ((size_t)1 << order < size)
		order++;
	if (!stage->scratch[order])
		ret = cuda_alloc(&dev->base, (size_t)1 << order, &stage->scratch[order]);
	*out = stage->scratch[order];
	return ret;
}
