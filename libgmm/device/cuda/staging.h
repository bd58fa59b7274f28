/* SPDX-License-Identifier: MIT */
/*
 * A pageable address is never passed to the driver, which may hold a stale registration for it.
 * Host functions copy such bytes through a pinned staging buffer, in stream order. Only that order
 * keeps the buffer's users apart, so it belongs to one queue or to one executable graph.
 */
#ifndef DEVICE_CUDA_STAGING_H
#define DEVICE_CUDA_STAGING_H

#include "device/cuda/driver.h"

#define STAGING_SIZE (4 * MIB)

struct cuda_staging {
	void *pinned; /* STAGING_SIZE bytes */
	enum pinning pinning;
	/* Device memory, indexed by log2 of its size. Queued work may be using any of it. */
	void *scratch[64];
};

int cuda_staging_create(struct cuda_device *dev, struct cuda_staging **out);
void cuda_staging_destroy(struct cuda_device *dev, struct cuda_staging *staging);

/* Gets device memory that a batch may use while it runs. It is valid as long as @staging. */
int cuda_staging_scratch(struct cuda_device *dev, struct cuda_staging *staging, size_t size,
			 char **out);

#endif /* DEVICE_CUDA_STAGING_H */
