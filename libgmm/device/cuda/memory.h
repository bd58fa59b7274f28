/* SPDX-License-Identifier: MIT */
/* The CUDA backend's memory operations. */
#ifndef DEVICE_CUDA_MEMORY_H
#define DEVICE_CUDA_MEMORY_H

#include "device/cuda/driver.h"

extern const struct device_memory_ops cuda_memory_ops;

/* Fills in the capacity, the granule and the NUMA node of struct device. */
int cuda_query_memory(struct cuda_device *dev);

#endif /* DEVICE_CUDA_MEMORY_H */
