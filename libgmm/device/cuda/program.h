/* SPDX-License-Identifier: MIT */
/*
 * A prepared batch: its commands as *steps* that the driver can do, to be
 * queued one by one or built into a CUgraph.
 *
 * A pageable address is never shown to the driver, which may hold a stale
 * registration for it. Such bytes go through a pinned *stage*, moved by host
 * functions in stream order.
 */
#ifndef DEVICE_CUDA_PROGRAM_H
#define DEVICE_CUDA_PROGRAM_H

#include "device/cuda/driver.h"
#include "device/cuda/kernels.h"

#define STAGE_SIZE (4 * MIB)

enum step_kind {
	STEP_HOST, /* the CPU does the copy */
	STEP_DMA,
	STEP_KERNEL,
};

struct step {
	enum step_kind kind;
	struct command command;
	struct program *program;
	union {
		struct cast_args cast;
		struct fill_args fill;
	} args; /* of one of our own kernels */
};

struct program {
	struct cuda_device *dev;
	const struct batch *batch;
	CUgraphExec exec; /* if it is to be replayed */
	void *own_stage; /* likewise: launches of one executable never overlap */
	atomic_uint on_host; /* host functions that are running */
	size_t count;
	struct step steps[];
};

int stage_create(struct cuda_device *dev, void **out);
void stage_destroy(struct cuda_device *dev, void *stage);

bool batch_needs_stage(const struct batch *batch);
int program_create(struct cuda_device *dev, const struct batch *batch, void *stage,
		   struct program **out);
void program_destroy(struct program *program);

int program_instantiate(struct program *program);
int program_launch(struct program *program, CUstream stream);

#endif /* DEVICE_CUDA_PROGRAM_H */
