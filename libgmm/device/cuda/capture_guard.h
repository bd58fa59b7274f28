/* SPDX-License-Identifier: MIT */
#ifndef DEVICE_CUDA_CAPTURE_GUARD_H
#define DEVICE_CUDA_CAPTURE_GUARD_H

#include "device/cuda/driver.h"

/* As queue_trap() and queue_untrap() in struct device_ops. */
int trap_set(struct cuda_device *dev, CUstream stream);
int trap_lift(struct cuda_device *dev, CUstream stream);

#endif /* DEVICE_CUDA_CAPTURE_GUARD_H */
