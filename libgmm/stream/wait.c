// SPDX-License-Identifier: MIT
#include "context/peers.h"
#include "stream/use.h"

static bool uses_storage(const struct submission *submission, const struct storage *s)
{
	if (!s)
		return submission->job;
	return submission->job ? job_uses(submission->job, s) :
				 storages_overlap(submission->held, s);
}

/* Returns the last submission before @below that uses @s, or that has a job if @s is NULL. */
static struct submission *last_submission(struct gmm_stream *stream, const struct storage *s,
					  uint64_t below)
{
	for (struct list *at = stream->submissions.prev; at != &stream->submissions;
	     at = at->prev) {
		struct submission *submission = container_of(at, struct submission, link);

		if (submission->ticket < below && uses_storage(submission, s))
			return submission;
	}
	return NULL;
}

/*
 * Callers search the submissions once for each of many storages. Retiring the finished ones first
 * keeps that from taking longer than the device needs anyway.
 */
static void retire_backlog(struct gmm_stream *stream)
{
	if (stream->last > load_relaxed(&stream->heap.passed) + POLL_EVERY)
		stream_retire_finished(stream);
}

/* Work queued during the application's capture cannot be waited for, but earlier work can. */
static void wait_for_submissions(struct gmm_stream *stream, const struct storage *s)
{
	uint64_t ticket = UINT64_MAX;
	struct submission *submission;

	retire_backlog(stream);
	while ((submission = last_submission(stream, s, ticket))) {
		ticket = submission->ticket;
		if (!stream_wait_through(stream, ticket))
			return;
	}
}

int stream_wait_idle(struct gmm_stream *stream)
{
	int ret = stream_wait_through(stream, stream_tail(stream));

	if (ret)
		wait_for_submissions(stream, NULL);
	return ret;
}

int stream_wait_previous_owner(const struct storage *s, struct queue *queue)
{
	const struct block *block = (s->parent ? s->parent : s)->block;
	struct queue *leader;
	int ret;

	if (!block || fence_passed(&block->inherited))
		return 0;
	leader = container_of(block->inherited.heap, struct gmm_stream, heap)->queue;
	if (queue == leader)
		return 0;
	ret = queue ? queue_ready(queue) : 0;
	if (ret)
		return ret;
	if (queue && can_follow(queue->device, leader->device))
		ret = queue->device->queues->add_dependency(queue, leader, block->inherited.ticket);
	else
		ret = leader->device->queues->wait(leader, block->inherited.ticket);
	if (ret)
		error_prefix("cannot wait for the stream that %s was allocated on",
			     name_of(s->gmm, s->id));
	return ret;
}

static int wait_for_queues(struct gmm *gmm)
{
	struct gmm_stream *stream;
	int ret = 0;

	if (gmm->device->is_gpu)
		return gmm->device->ops->synchronize(gmm->device);
	for_each_stream(stream, gmm)
		ret = ret ?: stream_ops(stream)->wait(stream->queue, stream->last);
	return ret;
}

int stream_wait_device(struct gmm *gmm)
{
	int ret = wait_for_queues(gmm);
	struct gmm *peer;

	if (gmm->has_shared)
		for_each_peer(peer, gmm)
			ret = ret ?: wait_for_queues(peer);
	return ret;
}

/* Retires the work of every stream: all of it, or with !@wait what has finished. */
static void retire_all(struct gmm *gmm, bool wait)
{
	struct gmm_stream *stream;

	for_each_stream(stream, gmm) {
		pthread_mutex_lock(&stream->lock);
		if (wait)
			stream_wait_idle(stream);
		else
			stream_retire_finished(stream);
		pthread_mutex_unlock(&stream->lock);
	}
}

void stream_poll_all(struct gmm *gmm)
{
	retire_all(gmm, false);
}

void stream_wait_all(struct gmm *gmm)
{
	retire_all(gmm, true);
}

void stream_wait_storage(struct gmm *gmm, const struct storage *s)
{
	struct gmm_stream *stream;

	for_each_stream(stream, gmm) {
		pthread_mutex_lock(&stream->lock);
		wait_for_submissions(stream, s);
		pthread_mutex_unlock(&stream->lock);
	}
}

void stream_release_storage(struct gmm *gmm, const struct storage *s)
{
	struct gmm_stream *stream;
	struct submission *submission;
	struct list dropped;

	list_init(&dropped);
	for_each_stream(stream, gmm) {
		pthread_mutex_lock(&stream->lock);
		wait_for_submissions(stream, s);
		/* The application's capture of the stream prevents waiting, and may never end. */
		while ((submission = last_submission(stream, s, UINT64_MAX)) &&
		       submission->held == s) {
			list_del(&submission->link);
			list_add(&submission->link, &dropped);
		}
		while ((submission = list_pop(&dropped, struct submission, link)))
			submission_retire(stream, submission);
		pthread_mutex_unlock(&stream->lock);
	}
}

static int wait_for_contents(struct gmm *gmm, struct storage *s)
{
	struct fence fence = storage_fence(s);
	struct gmm_stream *stream;
	int ret = 0;

	for_each_stream(stream, gmm) {
		pthread_mutex_lock(&stream->lock);
		wait_for_submissions(stream, s);
		if (use_is_declared(s, stream))
			ret = stream_wait_through(stream, stream_tail(stream));
		else if (fence.heap == &stream->heap)
			ret = stream_wait_through(stream, fence.ticket);
		pthread_mutex_unlock(&stream->lock);
		if (ret)
			break;
	}
	return ret;
}

int stream_wait_contents(struct gmm *gmm, struct storage *s)
{
	int ret = wait_for_contents(gmm, s);
	struct gmm *peer;

	if (storage_is_shared(s))
		for_each_peer(peer, gmm)
			ret = ret ?: wait_for_contents(peer, s);
	return ret;
}

/* Returns the last ticket that may write these bytes of @s, or 0. Caller holds stream.lock. */
static uint64_t last_write(struct gmm_stream *stream, struct storage *s, uint64_t start,
			   uint64_t end)
{
	if (use_may_write(s, stream))
		return stream_tail(stream);
	retire_backlog(stream);
	for (struct list *at = stream->submissions.prev; at != &stream->submissions;
	     at = at->prev) {
		struct submission *submission = container_of(at, struct submission, link);

		if (submission->job && job_writes(submission->job, start, end))
			return submission->ticket;
	}
	return 0;
}

static int wait_for_writers(struct gmm_stream *stream, struct gmm *gmm, struct storage *s,
			    uint64_t start, uint64_t size)
{
	struct gmm_stream *writer;

	for_each_stream(writer, gmm) {
		struct fence fence = { &writer->heap };
		int ret;

		if (writer == stream)
			continue;
		pthread_mutex_lock(&writer->lock);
		fence.ticket = last_write(writer, s, start, start + size);
		pthread_mutex_unlock(&writer->lock);
		ret = stream_order_after_fence(stream, fence);
		if (ret)
			return ret;
	}
	return 0;
}

int stream_order_after_writes(struct gmm_stream *stream, struct storage *s, uint64_t offset,
			      uint64_t size)
{
	uint64_t start = (uintptr_t)s->addr + offset;
	int ret = wait_for_writers(stream, stream->gmm, s, start, size);
	struct gmm *peer;

	if (storage_is_shared(s))
		for_each_peer(peer, stream->gmm)
			ret = ret ?: wait_for_writers(stream, peer, s, start, size);
	return ret;
}

int stream_order_after_fence(struct gmm_stream *stream, struct fence fence)
{
	struct gmm_stream *leader;

	if (fence_passed(&fence) || fence.heap == &stream->heap)
		return 0;
	leader = container_of(fence.heap, struct gmm_stream, heap);
	if (stream_ops(leader)->poll(leader->queue, fence.ticket) > 0)
		return 0;
	return gmm_stream_wait(stream, &(struct gmm_event){ leader, fence.ticket });
}

void stream_shrink(struct gmm *gmm, enum gmm_place place, enum reclaim_level level)
{
	struct gmm *peer;

	if (level == RECLAIM_CACHES)
		return;
	retire_all(gmm, level == RECLAIM_WAIT);
	if (gmm->shared_deferred)
		for_each_peer(peer, gmm)
			retire_all(peer, level == RECLAIM_WAIT);
}
