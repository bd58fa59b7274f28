/* SPDX-License-Identifier: MIT */
/*
 * A pageable address is never shown to the driver, which may hold a stale
 * registration for it. Such bytes go through a pinned *stage*, moved by host
 * functions in stream order. That order is all that keeps a stage's users apart,
 * so it belongs to one queue or to one executable graph.
 */
#ifndef DEVICE_CUDA_STAGING_H
#define DEVICE_CUDA_STAGING_H

#include "device/cuda/driver.h"

#define STAGE_SIZE (4 * MIB)

struct stage {
	void *pinned; /* STAGE_SIZE bytes */
	enum pinning pinning;
	/* Device memory, by the logarithm of its size. Queued work may be using any of it. */
	void *scratch[64];
};

/* *@out is a struct stage. */
int stage_create(struct cuda_device *dev, void **out);
void stage_destroy(struct cuda_device *dev, void *stage);

/* Device memory that a program may use while it runs. It lasts as long as the stage. */
int stage_scratch(struct cuda_device *dev, struct stage *stage, size_t size, char **out);

#endif /* DEVICE_CUDA_STAGING_H */
