// SPDX-License-Identifier: MIT
#include "context/peers.h"
#include "pool/pool.h"
#include "stream/use.h"

/* A stream that is never synchronised still lets go of finished jobs this often. */
#define POLL_EVERY 64

static void retire(struct gmm_stream *stream, struct flight *submission)
{
	int ret = submission->job ? job_verify(submission->job) : 0;

	if (ret < 0)
		error_keep(&stream->error, fail_in(ret, "memory changed under a queued operation"));
	job_put(submission->job);
	if (submission->held)
		storage_put(submission->held);
	free(submission);
}

void stream_retire_through(struct gmm_stream *stream, uint64_t ticket)
{
	if (ticket > load_relaxed(&stream->heap.passed))
		store_release(&stream->heap.passed, ticket);
	while (!list_empty(&stream->submissions) &&
	       list_first(&stream->submissions, struct flight, link)->ticket <= ticket)
		retire(stream, container_of(list_shift(&stream->submissions), struct flight, link));
	pool_collect(stream->gmm->pools[GMM_DEVICE], &stream->heap);
}

static bool has_finished(struct gmm_stream *stream, uint64_t ticket)
{
	int ret = stream_ops(stream)->poll(stream->queue, ticket);

	if (ret < 0)
		error_keep(&stream->error, ret);
	return ret;
}

void stream_retire_finished(struct gmm_stream *stream)
{
	uint64_t through = 0;
	struct flight *submission;
	bool any = false;

	if (list_empty(&stream->submissions) && load_relaxed(&stream->heap.passed) == stream->last)
		return;
	list_for_each_entry(submission, &stream->submissions, link) {
		if (!has_finished(stream, submission->ticket))
			goto out;
		through = submission->ticket;
		any = true;
	}
	if (has_finished(stream, stream->last)) {
		through = stream->last;
		any = true;
	}
out:
	if (any)
		stream_retire_through(stream, through);
}

int stream_wait_through(struct gmm_stream *stream, uint64_t ticket)
{
	int ret;

	pthread_mutex_unlock(&stream->lock);
	ret = stream_ops(stream)->wait(stream->queue, ticket);
	pthread_mutex_lock(&stream->lock);
	if (ret == -EBUSY)
		return ret;
	error_keep(&stream->error, ret);
	stream_retire_through(stream, ticket);
	return 0;
}

static bool uses_storage(const struct flight *submission, const struct storage *s)
{
	if (!s)
		return submission->job;
	return submission->job ? job_uses(submission->job, s) : storages_overlap(submission->held, s);
}

/* The last flight before ticket @below that reaches @s; or that has a job, if that is NULL. */
static struct flight *last_submission(struct gmm_stream *stream, const struct storage *s,
				  uint64_t below)
{
	for (struct list *at = stream->submissions.prev; at != &stream->submissions; at = at->prev) {
		struct flight *submission = container_of(at, struct flight, link);

		if (submission->ticket < below && uses_storage(submission, s))
			return submission;
	}
	return NULL;
}

/*
 * Callers search the flights once for each of many storages. So that this costs no more time
 * than the device needs anyway, those that have finished go first.
 */
static void stream_retire_backlog(struct gmm_stream *stream)
{
	if (stream->last > load_relaxed(&stream->heap.passed) + POLL_EVERY)
		stream_retire_finished(stream);
}

/* One that was queued during the caller's capture cannot be waited for, but earlier ones can. */
static void stream_wait_submissions(struct gmm_stream *stream, const struct storage *s)
{
	uint64_t ticket = UINT64_MAX;
	struct flight *submission;

	stream_retire_backlog(stream);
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
		stream_wait_submissions(stream, NULL);
	return ret;
}

uint64_t stream_tail(struct gmm_stream *stream)
{
	if (stream->shared)
		stream->last = stream_ops(stream)->mark(stream->queue);
	return stream->last;
}

int stream_submit_as(struct gmm_stream *stream, struct job *job, struct flight *submission)
{
	int ret;

	if (++stream->nr_submitted % POLL_EVERY == 0)
		stream_retire_finished(stream);

	for (size_t i = 0; i < job->written.count; i++)
		storage_written(job->written.at[i].storage);

	submission->job = job_get(job);
	ret = stream_ops(stream)->submit(stream->queue, &job->batch, &submission->ticket);
	stream->last = submission->ticket;
	list_add_tail(&submission->link, &stream->submissions);
	if (job->queue)
		job_set_fences(job, (struct fence){ &stream->heap, submission->ticket });
	return ret;
}

int stream_submit(struct gmm_stream *stream, struct job *job)
{
	struct flight *submission = calloc(1, sizeof(*submission));

	return submission ? stream_submit_as(stream, job, submission) : no_memory();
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
		ret = queue->device->queues->follow(queue, leader, block->inherited.ticket);
	else
		ret = leader->device->queues->wait(leader, block->inherited.ticket);
	if (ret)
		error_prefix("cannot wait for the stream that %s was allocated on",
			     name_of(s->gmm, s->id));
	return ret;
}

void streams_poll(struct gmm *gmm)
{
	struct gmm_stream *stream;

	for_each_stream(stream, gmm) {
		pthread_mutex_lock(&stream->lock);
		stream_retire_finished(stream);
		pthread_mutex_unlock(&stream->lock);
	}
}

void stream_wait_storage(struct gmm *gmm, const struct storage *s)
{
	struct gmm_stream *stream;

	for_each_stream(stream, gmm) {
		pthread_mutex_lock(&stream->lock);
		stream_wait_submissions(stream, s);
		pthread_mutex_unlock(&stream->lock);
	}
}

void stream_release_storage(struct gmm *gmm, const struct storage *s)
{
	struct gmm_stream *stream;
	struct flight *submission;
	struct list dropped;

	list_init(&dropped);
	for_each_stream(stream, gmm) {
		pthread_mutex_lock(&stream->lock);
		stream_wait_submissions(stream, s);
		/* The caller's own capture of the stream is in the way, and may never end. */
		while ((submission = last_submission(stream, s, UINT64_MAX)) && submission->held == s) {
			list_del(&submission->link);
			list_add(&submission->link, &dropped);
		}
		while ((submission = list_pop(&dropped, struct flight, link)))
			retire(stream, submission);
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
		stream_wait_submissions(stream, s);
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

int streams_wait_for_contents(struct gmm *gmm, struct storage *s)
{
	int ret = wait_for_contents(gmm, s);
	struct gmm *peer;

	if (storage_is_shared(s))
		for_each_peer(peer, gmm)
			ret = ret ?: wait_for_contents(peer, s);
	return ret;
}

/* Under the stream's lock. The last of its work that may write those bytes of @s, or 0. */
static uint64_t last_write(struct gmm_stream *stream, struct storage *s, uint64_t start,
			   uint64_t end)
{
	if (use_may_write(s, stream))
		return stream_tail(stream);
	stream_retire_backlog(stream);
	for (struct list *at = stream->submissions.prev; at != &stream->submissions; at = at->prev) {
		struct flight *submission = container_of(at, struct flight, link);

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
		ret = await_fence(stream, fence);
		if (ret)
			return ret;
	}
	return 0;
}

int await_writes(struct gmm_stream *stream, struct storage *s, uint64_t offset, uint64_t size)
{
	uint64_t start = (uintptr_t)s->addr + offset;
	int ret = wait_for_writers(stream, stream->gmm, s, start, size);
	struct gmm *peer;

	if (storage_is_shared(s))
		for_each_peer(peer, stream->gmm)
			ret = ret ?: wait_for_writers(stream, peer, s, start, size);
	return ret;
}

int await_fence(struct gmm_stream *stream, struct fence fence)
{
	struct gmm_stream *leader;

	if (fence_passed(&fence) || fence.heap == &stream->heap)
		return 0;
	leader = container_of(fence.heap, struct gmm_stream, heap);
	if (stream_ops(leader)->poll(leader->queue, fence.ticket) > 0)
		return 0;
	return gmm_stream_wait(stream, &(struct gmm_event){ leader, fence.ticket });
}

void streams_wait(struct gmm *gmm)
{
	struct gmm_stream *stream;

	for_each_stream(stream, gmm) {
		pthread_mutex_lock(&stream->lock);
		stream_wait_idle(stream);
		pthread_mutex_unlock(&stream->lock);
	}
}
