/* SPDX-License-Identifier: MIT */
/*
 * Digests memory, or searches it for the mark, where that memory is.
 *
 * A digest is a sum of hashed words, so threads can add them in any order, and a GPU's digest
 * equals the CPU's.
 */
#ifndef DEVICE_SCAN_H
#define DEVICE_SCAN_H

#include "core/vec.h"
#include "device/device.h"
#include "device/scan_tile.h"

struct scan_range {
	const char *addr;
	uint64_t size;
	uint64_t result;
};

typedef VEC(struct scan_range) scan_vec;

/*
 * Sets each result. @on_gpu says where all of the ranges are. It waits for no earlier work. On a
 * GPU it needs about 2 MiB of free memory, and returns -EOPNOTSUPP without libgmm's kernels.
 */
int device_scan(struct device *device, bool on_gpu, enum scan_kind kind, const scan_vec *ranges);

#endif /* DEVICE_SCAN_H */
