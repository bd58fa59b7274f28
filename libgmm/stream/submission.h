/* SPDX-License-Identifier: MIT */
/*
 * A stream keeps each job that it has submitted *in flight*, and so its storage
 * held, until somebody notices that the device has finished it: then it *lands*.
 *
 * Owned device storage that one stream alone is working on is not held but
 * *stamped* with a fence. Freed, it then goes to that stream's heap at once,
 * where later work on the stream can have it without waiting.
 */
#ifndef STREAM_SUBMISSION_H
#define STREAM_SUBMISSION_H

#include "pool/heap.h"
#include "stream/job.h"

/* It has either a job or, for the caller's own work, one storage. Landing it free()s it. */
struct flight {
	struct list link;
	uint64_t ticket;
	struct job *job;
	struct storage *held;
};

/* These run under the stream's lock. Those that wait drop it meanwhile. */
int stream_submit(struct gmm_stream *stream, struct job *job);
/* The same without allocating: it takes over @flight, which is fresh from calloc(). */
int stream_submit_as(struct gmm_stream *stream, struct job *job, struct flight *submission);
/* A ticket for all that is on the stream, the caller's own work included. */
uint64_t stream_tail(struct gmm_stream *stream);
/* Gives 0 and keeps any failure for the next sync; but see -EBUSY in struct device_ops. */
int stream_wait_through(struct gmm_stream *stream, uint64_t ticket);
/* The same for all work. With -EBUSY it has still waited for all of gmm's own. */
int stream_wait_idle(struct gmm_stream *stream);
void stream_retire_finished(struct gmm_stream *stream);
/* The device has finished @ticket, or will never run it. */
void stream_retire_through(struct gmm_stream *stream, uint64_t ticket);

/* Keeps work on @queue, or the caller if that is NULL, from a block's last tenant. */
int stream_wait_previous_owner(const struct storage *s, struct queue *queue);

/* Under no lock, these hold back a stream's later work. The first, behind other streams' writes. */
int await_writes(struct gmm_stream *stream, struct storage *s, uint64_t offset, uint64_t size);
int await_fence(struct gmm_stream *stream, struct fence fence);

/* Lets go of what has finished, on every stream. */
void streams_poll(struct gmm *gmm);
/* Waits for the flights that reach the memory of @s. */
void stream_wait_storage(struct gmm *gmm, const struct storage *s);
/* The same for owned storage whose context is closing: it drops what it cannot wait for. */
void stream_release_storage(struct gmm *gmm, const struct storage *s);
/* For all work of any context on a held storage, stamped and declared work too. 0 or -EBUSY. */
int streams_wait_for_contents(struct gmm *gmm, struct storage *s);
void streams_wait(struct gmm *gmm);

#endif /* STREAM_SUBMISSION_H */
