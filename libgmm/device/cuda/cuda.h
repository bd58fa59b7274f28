/* SPDX-License-Identifier: MIT */
/* The CUDA backend. Nothing here needs the toolkit's headers. */
#ifndef DEVICE_CUDA_CUDA_H
#define DEVICE_CUDA_CUDA_H

#include "device/device.h"

/* Loads and initialises the driver. Returns -ENOENT if this machine has no GPU. */
int cuda_probe(void **driver);
int cuda_open(void *driver, int ordinal, struct workers *workers, struct device **out);

#endif /* DEVICE_CUDA_CUDA_H */
