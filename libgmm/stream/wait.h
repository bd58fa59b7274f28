/* SPDX-License-Identifier: MIT */
/* Makes the caller, or a stream's later work, wait for earlier work on some memory. */
#ifndef STREAM_WAIT_H
#define STREAM_WAIT_H

#include "stream/submission.h"

/*
 * Like stream_wait_through(), for all of the stream's work. Even with -EBUSY it has waited for all
 * that gmm queued. Caller holds the stream's lock.
 */
int stream_wait_idle(struct gmm_stream *stream);
/* Makes @queue, or the caller if it is NULL, wait for the previous owner of the block of @s. */
int stream_wait_previous_owner(const struct storage *s, struct queue *queue);

/*
 * Waits for all work that can access the device's memory, other libraries' included. Takes no lock.
 */
int stream_wait_device(struct gmm *gmm);

/* For the rest, the caller holds no stream's lock. */

/* Makes the stream's later work wait for other streams' writes to these bytes. */
int stream_order_after_writes(struct gmm_stream *stream, struct storage *s, uint64_t offset,
			      uint64_t size);
/* Makes the stream's later work wait for @fence. */
int stream_order_after_fence(struct gmm_stream *stream, struct fence fence);

/* Retires the finished submissions of every stream. */
void stream_poll_all(struct gmm *gmm);
void stream_wait_all(struct gmm *gmm);
/* Waits for the submissions that use the memory of @s. */
void stream_wait_storage(struct gmm *gmm, const struct storage *s);
/* Like stream_wait_storage(), but drops those it cannot wait for. The owner of @s is closing. */
void stream_release_storage(struct gmm *gmm, const struct storage *s);
/* Waits for all contexts' work on a held storage, even fenced or declared. May return -EBUSY. */
int stream_wait_contents(struct gmm *gmm, struct storage *s);
/* The shrinker: retires the work, in any context, that may hold freed storage of @gmm. */
void stream_shrink(struct gmm *gmm, enum gmm_place place, enum reclaim_level level);

#endif /* STREAM_WAIT_H */
