/* SPDX-License-Identifier: MIT */
/*
 * The chunks that the targets need are handed to worker threads in batches, each contiguous in a
 * file. A worker reads a cold batch with one call, and a warm one in steps that it verifies while
 * they are in the CPU's cache.
 *
 * A warm chunk that goes unchanged to host memory is read in place. Others pass through a staging
 * buffer.
 */
#ifndef LOAD_WORKER_H
#define LOAD_WORKER_H

#include "io/transfer.h"
#include "load/pipeline.h"

#define BATCH_CHUNKS 512

/* One chunk of a target. */
struct read_chunk {
	const struct read_target *target;
	uint64_t offset; /* in the entry's data */
	size_t size;
};

struct read_batch {
	struct source *source;
	uint64_t start; /* in the source */
	size_t size;
	size_t count;
	struct read_chunk chunks[BATCH_CHUNKS];
};

struct load_pipeline {
	struct gmm *gmm;
	const struct gmm_load_opts *opts;
	const struct read_target *targets;
	size_t count;
	bool deliver; /* false in a pass that only verifies */
	size_t request_size; /* the largest of the sources' */
	bool cold; /* some of the data may not be in the page cache */

	struct queue *queue; /* NULL if nothing goes to a GPU */
	enum memory_kind staging_memory;
	char *staging;
	size_t worker_bytes, buffer_bytes;

	pthread_mutex_t lock; /* protects the rest; held during the progress callback */
	size_t next_target;
	uint64_t next_offset;
	uint64_t done, total;
	bool stopped;
};

/* Takes the next batch. Returns false if none is left. */
bool load_take_batch(struct load_pipeline *p, struct read_batch *batch);
int load_report_progress(struct load_pipeline *p, uint64_t bytes);
void load_stop(struct load_pipeline *p);

/* The body of worker number @worker, for workers_run(). */
int load_run_worker(void *pipeline, size_t worker);

/* Returns how many bytes a chunk puts in its target, and sets *@offset to where. */
uint64_t load_chunk_output(const struct read_chunk *chunk, uint64_t *offset);

#endif /* LOAD_WORKER_H */
