/* SPDX-License-Identifier: MIT */
/*
 * A stream keeps each job that it has submitted *in flight*, and so its storage
 * held, until somebody notices that the device has finished it.
 *
 * A destroyed stream waits for reuse until the context closes, so that any
 * thread can walk the streams without a lock.
 */
#ifndef STORAGE_STREAM_H
#define STORAGE_STREAM_H

#include "storage/job.h"

struct gmm_stream {
	struct gmm *gmm;
	struct queue *queue;
	struct gmm_stream *next;
	bool in_use; /* under gmm.lock */

	pthread_mutex_t lock; /* guards the rest */
	struct list flights;
	unsigned int submissions;
	struct kept_error error; /* for the next gmm_stream_sync() */

	bool capturing;
	struct list captured;
	struct kept_error capture_error;
};

int stream_check(const struct gmm_stream *stream);

/* Runs or records @op, and takes it over. @err is the failure, if any, to make it. */
int stream_queue(struct gmm_stream *stream, struct op *op, int err);
int stream_replay(struct gmm_stream *stream, struct job *job);

int stream_begin_capture(struct gmm_stream *stream);
/* Moves what was recorded to @ops, even on failure. */
int stream_end_capture(struct gmm_stream *stream, struct list *ops);

/* Lets go of what has finished, on every stream. */
void streams_poll(struct gmm *gmm);
/* Waits for the work that reaches the memory of @s, or for all work if that is NULL. */
void streams_wait_for(struct gmm *gmm, const struct storage *s);
/* An error that some stream has yet to report. */
int streams_error(struct gmm *gmm);
void streams_close(struct gmm *gmm);

#endif /* STORAGE_STREAM_H */
