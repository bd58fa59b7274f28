/* SPDX-License-Identifier: MIT */
/* A registrar makes host memory accessible to a device, as cuMemHostRegister() does. */
#ifndef ADOPT_REGISTRAR_H
#define ADOPT_REGISTRAR_H

#include "core/span.h"
#include "device/device.h"

/*
 * The callbacks run under regions.lock, on any thread including the reaper's. They are never
 * asked to register a page twice.
 */
struct registrar_ops {
	/* Returns -EEXIST if other code has registered some of the pages. */
	int (*reg)(void *arg, void *addr, size_t size, bool readonly, void **cookie);
	void (*dereg)(void *arg, void *cookie);
	size_t min_bytes; /* smaller ranges are staged instead */
};

struct registrar {
	const struct registrar_ops *ops; /* NULL if the device needs no registration */
	void *arg;
	struct span *registrations; /* by their pages */
};

struct registrar registrar_for_device(struct device *device);

#endif /* ADOPT_REGISTRAR_H */
