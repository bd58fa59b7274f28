/* SPDX-License-Identifier: MIT */
/*
 * The parts of the load pipeline. batch.c divides what the targets need into batches, each in one
 * file. A worker thread has a few *slots*, each of which takes a batch through read.c, then through
 * its checksums and casts in worker.c, and for a GPU through upload.c.
 *
 * Saves have a pipeline of their own, since a load chooses among a file's bytes and a save gathers
 * a tensor's.
 */
#ifndef LOAD_WORKER_H
#define LOAD_WORKER_H

#include "io/ring.h"
#include "io/transfer.h"
#include "load/pipeline.h"

#define BATCH_CHUNKS 512
/* What a buffer needs beyond a batch's bytes, to round both ends or to align each tensor. */
#define BATCH_PADDING (2 * DIRECT_ALIGN)
/* Less work than this is not worth waking a thread for. */
#define MIN_BATCH (512 * KIB)

/* Up to CHUNK_SIZE bytes of a target. One that is verified is what a checksum covers. */
struct read_chunk {
	const struct read_target *target;
	uint64_t offset; /* in the entry's data */
	size_t size;
};

/* Chunks in the order of the source. Only a warm batch has gaps that are not read. */
struct read_batch {
	struct source *source;
	uint64_t number; /* in the order in which they are taken */
	uint64_t start; /* in the source */
	size_t size; /* of the chunks, and of the gaps that are read with them */
	size_t count;
	struct read_chunk chunks[BATCH_CHUNKS];
};

enum read_mode {
	READ_WARM, /* in steps, each of which is verified while it is in the CPU's cache */
	READ_BUFFERED, /* a batch at a time, by many threads */
	READ_DIRECT, /* the same past the page cache, or else through a ring for each thread */
	READ_SEQUENTIAL, /* one batch at a time, in order */
	READ_REMOTE, /* a request for each batch, and a thread for each request */
};

struct load_pipeline {
	struct gmm *gmm;
	const struct gmm_load_opts *opts;
	const struct read_target *targets;
	size_t count;
	bool deliver; /* false in a pass that only verifies */
	enum read_mode mode;
	size_t request_size; /* the largest of the sources' */
	size_t max_gap; /* reading this many bytes is cheaper than skipping them */

	size_t nr_workers, nr_slots; /* the slots are each worker's */
	size_t nr_reads; /* in flight for each worker; above 1, through a ring */
	char *staging; /* NULL if each worker allocates its own, when it needs it */
	size_t worker_bytes, slot_bytes;

	struct queue *queue; /* NULL if nothing goes to a GPU */
	enum memory_kind staging_memory;
	char *scatter; /* NULL, or @slot_bytes on the GPU */
	pthread_mutex_t submit_lock; /* keeps the users of @scatter apart in the queue */

	pthread_mutex_t order_lock; /* held to take and read a sequential batch; before @lock */
	const struct source *last_source; /* under @order_lock */
	uint64_t last_end;

	pthread_mutex_t lock; /* protects the rest; held during the progress callback */
	size_t next_target;
	uint64_t next_offset, next_batch;
	uint64_t unread; /* an estimate */
	uint64_t done, total;
	uint64_t next_poll; /* when a source that waits may call the callback again, in ms */
	bool stopped;
	uint64_t failed_batch;
	struct saved_error error; /* of that batch */
};

struct load_slot {
	char *input; /* for the bytes of the file */
	char *output; /* request_size bytes, if data is sliced or cast for a GPU */
	size_t input_used, output_used;
	size_t nr_read; /* of the batch's chunks */

	int direct_fd; /* -1 unless a direct read has begun */
	struct io_request request;
	int nr_iov;

	VEC(struct command) copies; /* to the GPU, before they are merged */
	VEC(struct cast) casts;
	struct transfer transfer;

	/* The rest is large, and is not cleared. */
	struct read_batch batch;
	char *data[BATCH_CHUNKS]; /* where each chunk is read to */
	struct iovec iov[2 * BATCH_CHUNKS];
};

/* batch.c */

static inline uint64_t load_chunk_start(const struct read_chunk *chunk)
{
	return chunk->target->entry->offset + chunk->offset;
}

static inline bool load_verifies(const struct load_pipeline *p, const struct read_target *t)
{
	return t->entry->sums && !(p->opts->flags & GMM_LOAD_NO_VERIFY);
}

/* Returns how many bytes the part of the target's entry before @offset puts in the target. */
uint64_t load_output_before(const struct read_target *t, uint64_t offset);
/* Returns how many bytes a chunk puts in its target, and sets *@offset to where. */
uint64_t load_chunk_output(const struct read_chunk *chunk, uint64_t *offset);
/* Returns the bytes that the targets need, and those of the gaps up to @max_gap in a slice. */
uint64_t load_bytes_needed(const struct load_pipeline *p, size_t max_gap);
/* Takes the next batch. Returns false if none is left. */
bool load_take_batch(struct load_pipeline *p, struct read_batch *batch);
int load_report_progress(struct load_pipeline *p, const struct read_batch *batch);
/* The poll of struct source_load. */
int load_poll(void *pipeline);
/* Stops the load. Of several failures it reports the earliest batch's, whatever the timing. */
void load_fail(struct load_pipeline *p, const struct read_batch *batch, int err);

/* read_mode.c */

enum read_mode load_choose_mode(const struct load_pipeline *p);

/* read.c */

/* Returns where the chunk goes in host memory if it goes there unchanged, or else NULL. */
char *load_chunk_in_place(const struct load_pipeline *p, const struct read_chunk *chunk);
/* Begins a direct read of the slot's batch if it should have one. @ring may be NULL. */
void load_begin_direct(struct load_pipeline *p, struct load_slot *slot, struct io_ring *ring);
/* Ends any direct read. After one that fails, no chunk counts as read. */
void load_end_direct(struct load_pipeline *p, struct load_slot *slot, struct io_ring *ring);
/* Prepares the page cache for a buffered read of a cold batch. */
void load_prefetch(const struct load_pipeline *p, const struct read_batch *batch);
/* Reads at least one more chunk through the page cache. */
int load_read_more(struct load_pipeline *p, struct load_slot *slot);
/* Reads up to request_size bytes of the batch's source only to bring them into the page cache. */
int load_read_and_discard(struct load_slot *slot, uint64_t start, size_t size);

/* upload.c */

/* Notes a copy from the slot's staging memory to the GPU. */
int load_add_upload(struct load_pipeline *p, struct load_slot *slot, char *dst, const char *src,
		    size_t size, bool same_target);
/* Submits the slot's copies. transfer_wait() must follow, also on failure. */
int load_submit_uploads(struct load_pipeline *p, struct load_slot *slot);

/* worker.c */

/* The body of worker number @worker, for workers_run(). */
int load_run_worker(void *pipeline, size_t worker);

#endif /* LOAD_WORKER_H */
