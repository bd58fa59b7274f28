/* SPDX-License-Identifier: MIT */
/* The members of struct device_ops that concern memory. */
#ifndef DEVICE_CUDA_MEMORY_H
#define DEVICE_CUDA_MEMORY_H

#include "device/cuda/driver.h"

/* Fills in what struct device says of a GPU's memory. */
int cuda_survey_memory(struct cuda_device *dev);

int cuda_alloc(struct device *device, size_t size, void **out);
void cuda_free(struct device *device, void *addr);
int cuda_reserve(struct device *device, void *hint, size_t size, void **out);
void cuda_unreserve(struct device *device, void *addr, size_t size);
int cuda_map(struct device *device, void *addr, size_t size);
void cuda_unmap(struct device *device, void *addr, size_t size);
int cuda_identify(struct device *device, const void *addr, size_t size, uint64_t *identity);
int cuda_locate(struct device *device, uint64_t addr, struct location *location);
int cuda_pin(struct device *device, void *addr, size_t size, bool readonly);
void cuda_unpin(struct device *device, void *addr);
int cuda_alloc_pinned(struct device *device, size_t size, void **out);
void cuda_free_pinned(struct device *device, void *addr);

#endif /* DEVICE_CUDA_MEMORY_H */
