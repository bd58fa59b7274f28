/* SPDX-License-Identifier: MIT */
/*
 * A destroyed stream waits for reuse until the context closes, so that any
 * thread can walk the streams without a lock, and a fence is never left dangling.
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
	bool shared; /* as in struct device_ops */
	struct list submissions;
	unsigned int nr_submitted;
	struct kept_error error; /* for the next gmm_stream_sync() */

	struct capture *capture; /* NULL unless it is capturing, and then: */
	size_t chain; /* its index among the capture's members */
	struct frontier frontier;
	bool guarded; /* see queue_trap() */

	struct heap heap; /* of the device pool, and under its lock */
};

#define for_each_stream(stream, gmm) \
	for ((stream) = load_acquire(&(gmm)->streams); (stream); (stream) = (stream)->next)

static inline const struct device_queue_ops *stream_ops(const struct gmm_stream *stream)
{
	return stream->gmm->device->queues;
}

/* Another context may close, and take its queues along, unless the driver does the waiting. */
static inline bool can_follow(const struct device *device, const struct device *leader)
{
	return device == leader || (device->is_gpu && leader->is_gpu);
}

int stream_check(const struct gmm_stream *stream);

/* These three run under the stream's lock. The last ruins a capture, and gives -EBUSY. */
int stream_ready(struct gmm_stream *stream);
int stream_error(struct gmm_stream *stream);
int stream_refuse(struct gmm_stream *stream, const char *why);

/* Runs or records @op, and takes it over. @err is the failure, if any, to make it. */
int stream_queue(struct gmm_stream *stream, struct op *op, int err);
/* Fails if an operation would, whatever it is. */
int stream_state(struct gmm_stream *stream, bool *capturing);
/* Sets *@ticket if any of the job may run, also on failure. */
int stream_replay(struct gmm_stream *stream, struct job *job, uint64_t *ticket);

/* An error that some stream has yet to report. */
int stream_pending_error(struct gmm *gmm);
/* The first waits for all work. The second comes when no block with a fence can be freed. */
void stream_stop_all(struct gmm *gmm);
void stream_destroy_all(struct gmm *gmm);

#endif /* STREAM_STREAM_H */
