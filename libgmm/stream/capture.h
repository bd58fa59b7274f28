/* SPDX-License-Identifier: MIT */
/*
 * A *capture* collects the operations of its *members*: the stream that began it,
 * and those that have waited for one of its events. A member's *frontier* is the
 * operations that its next one waits for, and an event is a copy of that.
 */
#ifndef STREAM_CAPTURE_H
#define STREAM_CAPTURE_H

#include "core/vec.h"
#include "stream/op.h"

struct frontier {
	size_t *at; /* rising */
	size_t count;
};

struct capture_event {
	uint64_t point;
	struct frontier frontier;
};

struct scratch {
	gmm_id id;
	uint64_t bytes;
};

/* Whoever has ended it has it alone, but for @refs and @error. */
struct capture {
	atomic_uint refs;
	struct gmm_stream *origin;

	pthread_mutex_t lock; /* guards the rest */
	bool ended;
	struct kept_error error;
	VEC(struct gmm_stream *) members; /* some may have left */
	VEC(struct op *) ops;
	VEC(struct capture_event) events; /* by rising point */
	VEC(struct scratch) scratch; /* by rising id */
};

/* No queue reaches such a ticket. */
static inline bool point_is_captured(uint64_t point)
{
	return point >> 63;
}

int capture_begin(struct gmm_stream *stream);
/* Sets *@out, which the caller puts, unless the stream began no capture. */
int capture_end(struct gmm_stream *stream, struct capture **out);
/* Takes a stream out of its capture, if any, and ends that if the stream began it. */
void capture_abandon(struct gmm_stream *stream);
void capture_put(struct capture *capture);

int capture_follow(struct gmm_stream *stream, const struct gmm_event *event);
int capture_add_scratch(struct gmm_stream *stream, enum gmm_place place, uint64_t bytes,
			gmm_id *out);
/* NULL if it has none with that id. */
const struct scratch *capture_scratch(const struct capture *capture, gmm_id id);

/* These run under the lock of a member. The first takes @op over if it succeeds. */
int capture_record(struct gmm_stream *stream, struct op *op);
int capture_mark(struct gmm_stream *stream, uint64_t *point);
int capture_guard_stream(struct gmm_stream *stream);

/* Keeps @err, if it is one, for the capture's end; and returns it. */
int capture_invalidate(struct capture *capture, int err);

#endif /* STREAM_CAPTURE_H */
