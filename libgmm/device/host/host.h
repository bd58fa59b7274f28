/* SPDX-License-Identifier: MIT */
/* The host backend: a thread for each queue, and the workers for large commands. */
#ifndef DEVICE_HOST_HOST_H
#define DEVICE_HOST_HOST_H

#include "device/device.h"

int host_open(struct workers *workers, struct device **out);

/* Runs a command to its end. */
void host_execute(struct workers *workers, const struct command *command);

/* Casts elements [@begin, @end) with the best instructions that this CPU has. */
void host_cast_bf16(uint16_t *dst, const void *src, uint32_t from, uint64_t begin, uint64_t end);
/* Names those instructions. */
const char *host_vector_unit(void);

#endif /* DEVICE_HOST_HOST_H */
