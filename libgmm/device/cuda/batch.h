/* SPDX-License-Identifier: MIT */
/*
 * A prepared batch: its commands as *steps* that the driver can do, to be
 * queued one by one or built into a CUgraph.
 *
 * The tables of casts that are too long for a kernel's arguments go to the device
 * together. The first steps do that, unless the program is to be replayed: then
 * it is done once, beforehand.
 */
#ifndef DEVICE_CUDA_PROGRAM_H
#define DEVICE_CUDA_PROGRAM_H

#include "device/cuda/kernels.h"
#include "device/cuda/staging.h"

#define BLOCK_THREADS 256
/* Far more than any GPU runs at once. The kernel's own loop covers the rest. */
#define MAX_BLOCKS (1U << 20)

static inline unsigned int blocks_for(uint64_t count)
{
	return min_u64(div_up(count, BLOCK_THREADS), MAX_BLOCKS);
}

enum step_kind {
	STEP_HOST, /* the CPU does it */
	STEP_DMA,
	STEP_KERNEL,
	STEP_FOREIGN, /* a launch of the program's executable */
};

struct step {
	enum step_kind kind;
	struct command command;
	struct program *program;
	size_t origin; /* the index of the batch's command that it is part of */
	bool staged;
	union {
		struct cast_many_args cast;
		struct fill_args fill;
	} args; /* of one of our own kernels */
};

/* Held by a struct replay, and by each program that it has been updated to. */
struct executable {
	CUgraphExec handle;
	atomic_uint refs;
};

struct program {
	struct cuda_device *dev;
	const struct batch *batch;
	struct executable *executable; /* if it is to be replayed */
	bool stepwise; /* that is one of its steps, and not all of them */
	void *own_stage; /* likewise: launches of one executable never overlap */
	atomic_uint on_host; /* host functions that are running */
	union cast_slot *tables; /* the long ones */
	size_t uploads; /* the steps that move @tables */
	size_t count;
	struct step steps[]; /* and behind them, a struct cast_few_args for each short table */
};

bool batch_needs_stage(const struct batch *batch);
int program_create(struct cuda_device *dev, const struct batch *batch, void *stage,
		   struct program **out);
void program_destroy(struct program *program);

int program_launch(struct program *program, CUstream stream);
void CUDA_CB step_run_on_host(void *step);

/* These are for a program that is to be replayed. */
int program_upload(struct program *program);
int program_instantiate(struct program *program, struct replay *replay);
/* Updates the replay's executable to @graph, or else makes a new one. */
int executable_make(struct cuda_device *dev, struct replay *replay, CUgraph graph, uint64_t flags);
void executable_put(struct device *device, void *executable);

#endif /* DEVICE_CUDA_PROGRAM_H */
