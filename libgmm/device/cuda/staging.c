// SPDX-License-Identifier: MIT
#include "device/cuda/staging.h"

/* 64 KiB, which is a table of some 1,600 dense tensors. */
#define MIN_SCRATCH_ORDER 16

int cuda_staging_create(struct cuda_device *dev, struct cuda_staging **out)
{
	const struct host_layout layout = { STAGING_SIZE, STAGING_SIZE, .dontfork = true };
	struct cuda_staging *staging = calloc(1, sizeof(*staging));
	int ret;

	if (!staging)
		return no_memory();
	ret = device_map_pinned(&dev->base, layout, &staging->pinned, &staging->pinning);
	if (ret)
		free(staging);
	else
		*out = staging;
	return ret;
}

void cuda_staging_destroy(struct cuda_device *dev, struct cuda_staging *staging)
{
	if (!staging)
		return;
	for (size_t order = 0; order < ARRAY_SIZE(staging->scratch); order++)
		if (staging->scratch[order])
			dev->base.memory->free(&dev->base, staging->scratch[order]);
	device_unmap_pinned(&dev->base, staging->pinned, STAGING_SIZE, staging->pinning);
	free(staging);
}

/* Smaller buffers are kept, since freeing one may synchronise the whole device. */
int cuda_staging_scratch(struct cuda_device *dev, struct cuda_staging *staging, size_t size,
			 char **out)
{
	unsigned int order = MIN_SCRATCH_ORDER;
	int ret = 0;

	while ((size_t)1 << order < size)
		order++;
	if (!staging->scratch[order])
		ret = dev->base.memory->alloc(&dev->base, (size_t)1 << order,
					      &staging->scratch[order]);
	*out = staging->scratch[order];
	return ret;
}
