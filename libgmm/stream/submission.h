/* SPDX-License-Identifier: MIT */
/*
 * A submission is a job that is in flight on a stream. It keeps the job's storage held until some
 * thread notices that the device has finished it, and retires it.
 *
 * Owned device storage that only one stream is working on is protected by a fence instead of a
 * hold. When freed, it goes to that stream's heap at once, where later work on the stream can
 * reuse it without waiting.
 */
#ifndef STREAM_SUBMISSION_H
#define STREAM_SUBMISSION_H

#include "pool/heap.h"
#include "stream/job.h"

/* A stream that is never synchronised still retires finished jobs this often. */
#define POLL_EVERY 64

/* It has either a job or, for the application's own work, one held storage. */
struct submission {
	struct list link;
	uint64_t ticket;
	struct job *job;
	struct storage *held;
};

/* For all of these, the caller holds the stream's lock. */

int stream_submit(struct gmm_stream *stream, struct job *job);
/* Like stream_submit(), without allocating. Takes ownership of @submission, fresh from calloc(). */
int stream_submit_as(struct gmm_stream *stream, struct job *job, struct submission *submission);
/* Returns a ticket for all that is on the stream, including the application's own work. */
uint64_t stream_tail(struct gmm_stream *stream);
/*
 * Waits for @ticket, and drops the lock meanwhile. Returns 0 and keeps any failure for the next
 * sync, except for the -EBUSY of device_queue_ops.wait.
 */
int stream_wait_through(struct gmm_stream *stream, uint64_t ticket);
/* Retires the submissions that have finished, without waiting. */
void stream_retire_finished(struct gmm_stream *stream);
/* Retires all up to @ticket, which the device has finished or will never run. */
void stream_retire_through(struct gmm_stream *stream, uint64_t ticket);
/* Drops the holds of a submission that is on no list, and frees it. */
void submission_retire(struct gmm_stream *stream, struct submission *submission);

#endif /* STREAM_SUBMISSION_H */
