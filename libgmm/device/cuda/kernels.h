/* SPDX-License-Identifier: MIT */
/* The arguments of libgmm's built-in kernels. */
#ifndef DEVICE_CUDA_KERNELS_H
#define DEVICE_CUDA_KERNELS_H

#include <stdint.h>

#include "device/put.h"
#include "device/scan_tile.h"

/*
 * A *row* runs along a cast's last dimension, and a *group* is the CAST_GROUP elements of a row
 * that a thread converts at once. Each thread of a warp converts CAST_ITERATIONS groups. All of a
 * warp's groups belong to one cast, so the warp never diverges on a dtype.
 */
#define CAST_GROUP 8
#define CAST_ITERATIONS 4
#define CAST_WARP 32

enum cast_flags {
	CAST_SATURATE = 1 << 0,
	CAST_ROW_SECOND = 1 << 1, /* the row is the second dimension, and not the first */
};

struct cast_desc {
	char *dst;
	const char *src;
	uint64_t first; /* its first index in the launch */
	uint64_t length; /* of a row */
	uint32_t dims; /* the slot of its first dimension */
	uint8_t to, from, flags;
	uint8_t ndim; /* 0 for a single row that is dense on both sides */
};

/* Neighbouring threads differ in a cast's first dimension. The row's size is in groups. */
struct cast_dim {
	uint64_t size;
	uint64_t dst_stride, src_stride; /* in elements */
};

/* A *table* has a struct cast_desc for each cast, followed by the dimensions of all of them. */
union cast_slot {
	struct cast_desc desc;
	struct cast_dim dim;
};

/* Every launch copies all of its arguments, so these stay at half of the 4 KiB allowed. */
#define CAST_FEW_SLOTS 51

struct cast_few_args {
	uint32_t nr;
	union cast_slot table[CAST_FEW_SLOTS];
};

struct cast_many_args {
	uint32_t nr;
	const union cast_slot *table;
};

struct fill_args {
	void *dst;
	uint64_t element;
	uint32_t width;
};

#endif /* DEVICE_CUDA_KERNELS_H */
