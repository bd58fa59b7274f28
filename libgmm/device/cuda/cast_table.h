/* SPDX-License-Identifier: MIT */
/* Describes a cast command to the kernels. */
#ifndef DEVICE_CUDA_CAST_TABLE_H
#define DEVICE_CUDA_CAST_TABLE_H

#include "device/cuda/kernels.h"
#include "device/device.h"

size_t table_slots(const struct command *command);
/* Returns the count to launch with. */
uint64_t table_write(union cast_slot *table, const struct command *command);

#endif /* DEVICE_CUDA_CAST_TABLE_H */
