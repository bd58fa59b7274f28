// SPDX-License-Identifier: MIT
#include "context/peers.h"
#include "pool/pool.h"
#include "stream/use.h"

/* A stream that is never synchronised still lets go of finished jobs this often. */
#define POLL_EVERY 64

static void land(struct gmm_stream *stream, struct flight *flight)
{
	int ret = flight->job ? job_verify(flight->job) : 0;

	if (ret < 0)
		error_save(&stream->error, fail_in(ret, "memory changed under a queued operation"));
	job_put(flight->job);
	if (flight->held)
		storage_put(flight->held);
	free(flight);
}

void stream_land_through(struct gmm_stream *stream, uint64_t ticket)
{
	if (ticket > load_relaxed(&stream->heap.passed))
		store_release(&stream->heap.passed, ticket);
	while (!list_empty(&stream->flights) &&
	       list_first(&stream->flights, struct flight, link)->ticket <= ticket)
		land(stream, container_of(list_shift(&stream->flights), struct flight, link));
	pool_collect(stream->gmm->pools[GMM_DEVICE], &stream->heap);
}

static bool has_finished(struct gmm_stream *stream, uint64_t ticket)
{
	int ret = stream_ops(stream)->poll(stream->queue, ticket);

	if (ret < 0)
		error_save(&stream->error, ret);
	return ret;
}

void stream_land_finished(struct gmm_stream *stream)
{
	uint64_t through = 0;
	struct flight *flight;
	bool any = false;

	if (list_empty(&stream->flights) && load_relaxed(&stream->heap.passed) == stream->last)
		return;
	list_for_each_entry(flight, &stream->flights, link) {
		if (!has_finished(stream, flight->ticket))
			goto out;
		through = flight->ticket;
		any = true;
	}
	if (has_finished(stream, stream->last)) {
		through = stream->last;
		any = true;
	}
out:
	if (any)
		stream_land_through(stream, through);
}

int stream_wait_through(struct gmm_stream *stream, uint64_t ticket)
{
	int ret;

	pthread_mutex_unlock(&stream->lock);
	ret = stream_ops(stream)->wait(stream->queue, ticket);
	pthread_mutex_lock(&stream->lock);
	if (ret == -EBUSY)
		return ret;
	error_save(&stream->error, ret);
	stream_land_through(stream, ticket);
	return 0;
}

static bool reaches(const struct flight *flight, const struct storage *s)
{
	if (!s)
		return flight->job;
	return flight->job ? job_reaches(flight->job, s) : storages_overlap(flight->held, s);
}

/* The last flight before ticket @below that reaches @s; or that has a job, if that is NULL. */
static struct flight *last_flight(struct gmm_stream *stream, const struct storage *s,
				  uint64_t below)
{
	for (struct list *at = stream->flights.prev; at != &stream->flights; at = at->prev) {
		struct flight *flight = container_of(at, struct flight, link);

		if (flight->ticket < below && reaches(flight, s))
			return flight;
	}
	return NULL;
}

/*
 * Callers search the flights once for each of many storages. So that this costs no more time
 * than the device needs anyway, those that have finished go first.
 */
static void shorten_search(struct gmm_stream *stream)
{
	if (stream->last > load_relaxed(&stream->heap.passed) + POLL_EVERY)
		stream_land_finished(stream);
}

/* One that was queued during the caller's capture cannot be waited for, but earlier ones can. */
static void wait_for_flights(struct gmm_stream *stream, const struct storage *s)
{
	uint64_t ticket = UINT64_MAX;
	struct flight *flight;

	shorten_search(stream);
	while ((flight = last_flight(stream, s, ticket))) {
		ticket = flight->ticket;
		if (!stream_wait_through(stream, ticket))
			return;
	}
}

int stream_wait_all(struct gmm_stream *stream)
{
	int ret = stream_wait_through(stream, stream_tail(stream));

	if (ret)
		wait_for_flights(stream, NULL);
	return ret;
}

uint64_t stream_tail(struct gmm_stream *stream)
{
	if (stream->shared)
		stream->last = stream_ops(stream)->record(stream->queue);
	return stream->last;
}

int stream_submit_as(struct gmm_stream *stream, struct job *job, struct flight *flight)
{
	int ret;

	if (++stream->submissions % POLL_EVERY == 0)
		stream_land_finished(stream);

	for (size_t i = 0; i < job->written.count; i++)
		storage_written(job->written.at[i].storage);

	flight->job = job_get(job);
	ret = stream_ops(stream)->submit(stream->queue, &job->batch, &flight->ticket);
	stream->last = flight->ticket;
	list_add_tail(&flight->link, &stream->flights);
	if (job->queue)
		job_stamp(job, (struct fence){ &stream->heap, flight->ticket });
	return ret;
}

int stream_submit(struct gmm_stream *stream, struct job *job)
{
	struct flight *flight = calloc(1, sizeof(*flight));

	return flight ? stream_submit_as(stream, job, flight) : no_memory();
}

int await_last_tenant(const struct storage *s, struct queue *queue)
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

void streams_poll(struct gmm *gmm)
{
	struct gmm_stream *stream;

	for_each_stream(stream, gmm) {
		pthread_mutex_lock(&stream->lock);
		stream_land_finished(stream);
		pthread_mutex_unlock(&stream->lock);
	}
}

void streams_wait_for(struct gmm *gmm, const struct storage *s)
{
	struct gmm_stream *stream;

	for_each_stream(stream, gmm) {
		pthread_mutex_lock(&stream->lock);
		wait_for_flights(stream, s);
		pthread_mutex_unlock(&stream->lock);
	}
}

void streams_release(struct gmm *gmm, const struct storage *s)
{
	struct gmm_stream *stream;
	struct flight *flight;
	struct list dropped;

	list_init(&dropped);
	for_each_stream(stream, gmm) {
		pthread_mutex_lock(&stream->lock);
		wait_for_flights(stream, s);
		/* The caller's own capture of the stream is in the way, and may never end. */
		while ((flight = last_flight(stream, s, UINT64_MAX)) && flight->held == s) {
			list_del(&flight->link);
			list_add(&flight->link, &dropped);
		}
		while ((flight = list_pop(&dropped, struct flight, link)))
			land(stream, flight);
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
		wait_for_flights(stream, s);
		if (is_declared_on(s, stream))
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
	if (may_write_unseen(s, stream))
		return stream_tail(stream);
	shorten_search(stream);
	for (struct list *at = stream->flights.prev; at != &stream->flights; at = at->prev) {
		struct flight *flight = container_of(at, struct flight, link);

		if (flight->job && job_writes(flight->job, start, end))
			return flight->ticket;
	}
	return 0;
}

static int await_writers(struct gmm_stream *stream, struct gmm *gmm, struct storage *s,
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
	int ret = await_writers(stream, stream->gmm, s, start, size);
	struct gmm *peer;

	if (storage_is_shared(s))
		for_each_peer(peer, stream->gmm)
			ret = ret ?: await_writers(stream, peer, s, start, size);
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
		stream_wait_all(stream);
		pthread_mutex_unlock(&stream->lock);
	}
}
