/* SPDX-License-Identifier: MIT */
/* Back-pressure: a caller that runs far ahead of its streams waits for them. */
#ifndef STREAM_BACK_PRESSURE_H
#define STREAM_BACK_PRESSURE_H

#include "stream/stream.h"

/* How many tickets a stream may have outstanding. Each has a job, of a few hundred bytes. */
#define MAX_QUEUE_DEPTH 65536

/*
 * Called before a pool grows by @size bytes. If too much of it has been freed and is only
 * waiting for queued work, waits for some of that work and returns true. The rules of
 * reclaim_step() apply to the caller.
 */
bool back_pressure_on_growth(struct gmm *gmm, enum gmm_place place, uint64_t size);

/* Called after a submission. Caller holds the stream's lock, which is dropped while waiting. */
static inline void back_pressure_on_submit(struct gmm_stream *stream)
{
	uint64_t last = load_relaxed(&stream->last);

	if (unlikely(last > load_relaxed(&stream->heap.passed) + MAX_QUEUE_DEPTH))
		stream_wait_through(stream, last - MAX_QUEUE_DEPTH / 2);
}

#endif /* STREAM_BACK_PRESSURE_H */
