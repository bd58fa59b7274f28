/* SPDX-License-Identifier: MIT */
/*
 * A prepared batch: its commands, lowered to *steps* that the driver can run. The steps are queued
 * one by one, or built into a CUgraph.
 *
 * Cast tables that are too long for a kernel's arguments are uploaded to the device together. The
 * first steps do that, except in a batch that will be replayed: its tables are uploaded once, when
 * it is prepared.
 */
#ifndef DEVICE_CUDA_BATCH_H
#define DEVICE_CUDA_BATCH_H

#include "device/cuda/kernels.h"
#include "device/cuda/staging.h"

#define BLOCK_THREADS 256
/* Far more than any GPU runs at once. The kernel's own loop covers the rest. */
#define MAX_BLOCKS (1U << 20)

static inline unsigned int blocks_for(uint64_t count)
{
	return min_u64(div_up(count, BLOCK_THREADS), MAX_BLOCKS);
}

/* Sets the address of the side @which, dst or src, of the CUDA_MEMCPY3D @p. */
#define MEMCPY_SET(p, which, addr, on_host)                                             \
	((p).which##MemoryType = (on_host) ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE, \
	 (p).which##Host = (on_host) ? (void *)(uintptr_t)(addr) : NULL,                \
	 (p).which##Device = (on_host) ? 0 : (addr))

enum cuda_step_kind {
	STEP_HOST, /* runs on the CPU, as a host function */
	STEP_DMA,
	STEP_KERNEL,
	STEP_FOREIGN, /* launches the batch's executable graph */
};

struct cuda_step {
	enum cuda_step_kind kind;
	struct command command;
	struct cuda_batch *prepared;
	size_t origin; /* the index of the command that it was lowered from */
	bool staged; /* uses the staging buffer */
	union {
		struct cast_many_args cast;
		struct fill_args fill;
	} args; /* of a built-in kernel */
};

/* The struct replay has a reference, and so has each batch that the graph has been updated to. */
struct cuda_exec {
	CUgraphExec handle;
	atomic_uint refs;
};

struct cuda_batch {
	struct cuda_device *dev;
	const struct batch *batch;
	struct cuda_exec *executable; /* set if the batch will be replayed */
	bool stepwise; /* @executable is one of the steps, and does not contain them */
	struct cuda_staging *own_staging; /* for replay; launches of one executable never overlap */
	atomic_uint on_host; /* the number of host functions that are running */
	union cast_slot *tables; /* those that do not fit in a kernel's arguments */
	size_t uploads; /* the number of leading steps that upload @tables */
	size_t count;
	struct cuda_step steps[]; /* then a struct cast_few_args for each short table */
};

/*
 * Prepares @batch. If it needs a staging buffer it uses *@staging, which is created if it is NULL.
 * With @staging NULL, the batch is prepared for replay and owns its staging buffer.
 */
int cuda_batch_create(struct cuda_device *dev, struct batch *batch, struct cuda_staging **staging);
void cuda_batch_destroy(struct cuda_batch *prepared);
int cuda_batch_launch(struct cuda_batch *prepared, CUstream stream);
/* Uploads the long cast tables of a batch that will be replayed, and waits for that. */
int cuda_batch_upload(struct cuda_batch *prepared);
/* Updates or creates the replay's executable graph, and takes a reference to it. */
int cuda_batch_instantiate(struct cuda_batch *prepared, struct replay *replay);
void CUDA_CB cuda_run_host_step(void *step);

/* Updates the replay's executable graph to match @graph, or else instantiates a new one. */
int cuda_exec_update(struct cuda_device *dev, struct replay *replay, CUgraph graph, uint64_t flags);
void cuda_exec_put(struct device *device, void *exec);

size_t cuda_cast_table_slots(const struct command *command);
/* Fills in @table. Returns the count to launch the cast kernel with. */
uint64_t cuda_cast_table_write(union cast_slot *table, const struct command *command);

#endif /* DEVICE_CUDA_BATCH_H */
