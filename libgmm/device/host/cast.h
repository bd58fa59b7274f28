/* SPDX-License-Identifier: MIT */
/* Casts on the CPU. This needs nothing from the rest of the library. */
#ifndef DEVICE_HOST_CAST_H
#define DEVICE_HOST_CAST_H

#include "device/device.h"
#include "device/host/unit.h"

/* The work in a cast command: its elements, and a little more for each tensor. */
uint64_t host_cast_cost(const struct command *command);

/* Does part of that work. Parts that do not overlap write different elements. */
void host_cast(const struct unit *unit, const struct command *command, uint64_t begin,
	       uint64_t end);

#endif /* DEVICE_HOST_CAST_H */
