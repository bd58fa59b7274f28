/* SPDX-License-Identifier: MIT */
/*
 * A capture records the operations of its members: the stream that began it, and those that have
 * waited for one of its events. A member's frontier is the set of operations that its next one
 * depends on, and an event is a copy of a frontier.
 */
#ifndef STREAM_CAPTURE_H
#define STREAM_CAPTURE_H

#include "core/vec.h"
#include "stream/op.h"

struct frontier {
	size_t *at; /* sorted indices into capture.ops */
	size_t count;
};

struct capture_event {
	uint64_t point; /* first, for by_first_u64() */
	struct frontier frontier;
};

struct scratch {
	gmm_id id; /* first, for by_first_u64() */
	uint64_t bytes;
};

/* The thread that ended it has exclusive access, except to @refs and @error. */
struct capture {
	atomic_uint refs;
	struct gmm_stream *origin;

	pthread_mutex_t lock; /* guards the rest */
	bool ended;
	struct saved_error error;
	VEC(struct gmm_stream *) members; /* some may have left */
	VEC(struct op *) ops;
	VEC(struct capture_event) events; /* sorted by point */
	VEC(struct scratch) scratch; /* sorted by id */
};

/* Captured points have the top bit set, which no queue's ticket reaches. */
static inline bool point_is_captured(uint64_t point)
{
	return point >> 63;
}

int capture_begin(struct gmm_stream *stream);
/* Sets *@out to a reference, also on failure, unless the stream began no capture. */
int capture_end(struct gmm_stream *stream, struct capture **out);
/* Takes a stream out of its capture, if any, and ends that if the stream began it. */
void capture_abandon(struct gmm_stream *stream);
void capture_put(struct capture *capture);

int capture_follow(struct gmm_stream *stream, const struct gmm_event *event);
int capture_add_scratch(struct gmm_stream *stream, enum gmm_place place, uint64_t bytes,
			gmm_id *out);
/* Returns the scratch with this id, or NULL. */
const struct scratch *capture_scratch(const struct capture *capture, gmm_id id);

/* Takes ownership of @op on success. Caller holds the lock of @stream, a member. */
int capture_record(struct gmm_stream *stream, struct op *op);
/* Records an event. Caller holds the lock of @stream, a member. */
int capture_mark(struct gmm_stream *stream, uint64_t *point);
/* Detects application work on a shared stream. Caller holds the lock of @stream, a member. */
int capture_guard_stream(struct gmm_stream *stream);

/* Makes the capture, which may be NULL, end with @err unless that is 0. Returns @err. */
int capture_invalidate(struct capture *capture, int err);

#endif /* STREAM_CAPTURE_H */
