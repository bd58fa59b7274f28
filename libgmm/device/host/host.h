/* SPDX-License-Identifier: MIT */
/* The host backend: a thread for each queue, and the workers for large commands. */
#ifndef DEVICE_HOST_HOST_H
#define DEVICE_HOST_HOST_H

#include "device/device.h"

int host_open(struct workers *workers, struct device **out);

/* Runs a command, and returns when it has finished. */
void host_execute(struct workers *workers, const struct command *command);

#endif /* DEVICE_HOST_HOST_H */
