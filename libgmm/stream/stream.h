/* SPDX-License-Identifier: MIT */
/*
 * A destroyed stream is kept for reuse until the context closes, so that any thread can walk the
 * list without a lock, and no fence is left dangling.
 */
#ifndef STREAM_STREAM_H
#define STREAM_STREAM_H

#include "stream/capture.h"
#include "stream/wait.h"

struct gmm_stream {
	struct gmm *gmm;
	struct queue *queue;
	struct gmm_stream *next;
	bool in_use; /* under gmm.lock */

	pthread_mutex_t lock; /* guards the rest; the atomics may be read without it */
	_Atomic uint64_t generation; /* how often it has been destroyed */
	_Atomic uint64_t last; /* the latest ticket that it has taken */
	bool shared; /* the application has its native stream too */
	struct list submissions;
	unsigned int nr_submitted;
	struct saved_error error; /* for the next gmm_stream_sync() */

	struct capture *capture; /* NULL unless it is capturing, and then: */
	size_t chain; /* its index among the capture's members */
	struct frontier frontier;
	bool guarded; /* see capture_guard_stream() */

	struct heap heap; /* of the device pool, and under its lock */
};

#define for_each_stream(stream, gmm) \
	for ((stream) = load_acquire(&(gmm)->streams); (stream); (stream) = (stream)->next)

static inline const struct device_queue_ops *stream_ops(const struct gmm_stream *stream)
{
	return stream->gmm->device->queues;
}

/*
 * Returns whether a queue of @device can wait for one of @leader. Another context may close and
 * destroy its queues, so that is safe only if the driver does the waiting.
 */
static inline bool can_follow(const struct device *device, const struct device *leader)
{
	return device == leader || (device->is_gpu && leader->is_gpu);
}

int stream_check(const struct gmm_stream *stream);

/* Checks that work can be queued now. Caller holds the stream's lock. */
int stream_ready(struct gmm_stream *stream);
/* Returns the device's fault or the stream's deferred error. Caller holds the stream's lock. */
int stream_error(struct gmm_stream *stream);
/* Fails with -EBUSY, and invalidates any capture. Caller holds the stream's lock. */
int stream_refuse(struct gmm_stream *stream, const char *why);

/* Runs or records @op, and takes ownership of it. @err is the error from building it, or 0. */
int stream_queue(struct gmm_stream *stream, struct op *op, int err);
/* Fails if any operation on the stream would. */
int stream_state(struct gmm_stream *stream, bool *capturing);
/* Submits a graph's job. Sets *@ticket if any of it may run, also on failure. */
int stream_replay(struct gmm_stream *stream, struct job *job, uint64_t *ticket);

/* Returns an error that some stream has yet to report, or 0. */
int stream_pending_error(struct gmm *gmm);
/* For gmm_close(). Abandons all captures and waits for all work. */
void stream_stop_all(struct gmm *gmm);
/* For gmm_close(), once no block with a fence can be freed any more. */
void stream_destroy_all(struct gmm *gmm);

#endif /* STREAM_STREAM_H */
