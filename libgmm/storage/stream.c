// SPDX-License-Identifier: MIT
#include "core/opts.h"
#include "storage/stream.h"

/* A stream that is never synchronised still lets go of finished jobs this often. */
#define POLL_EVERY 64

struct flight {
	struct list link;
	struct job *job;
	uint64_t ticket;
};

#define for_each_stream(stream, gmm) \
	for ((stream) = load_acquire(&(gmm)->streams); (stream); (stream) = (stream)->next)

static const struct device_ops *ops_of(const struct gmm_stream *stream)
{
	return stream->gmm->device->ops;
}

int stream_check(const struct gmm_stream *stream)
{
	return stream ? context_check(stream->gmm) : fail(-EINVAL, "the stream is NULL");
}

/* These run under the stream's lock. */
static void land_first(struct gmm_stream *stream)
{
	struct flight *flight = container_of(list_shift(&stream->flights), struct flight, link);
	int ret = job_verify(flight->job);

	if (ret < 0)
		error_keep(&stream->error, fail_in(ret, "memory changed under a queued operation"));
	job_put(flight->job);
	free(flight);
}

static void land_finished(struct gmm_stream *stream)
{
	while (!list_empty(&stream->flights)) {
		uint64_t ticket = list_first(&stream->flights, struct flight, link)->ticket;
		int ret = ops_of(stream)->poll(stream->queue, ticket);

		if (!ret)
			break;
		if (ret < 0)
			error_keep(&stream->error, ret);
		land_first(stream);
	}
}

/* Drops the lock while it waits, so that other threads can go on queueing. */
static void wait_for_flight(struct gmm_stream *stream, const struct flight *flight)
{
	uint64_t ticket = flight->ticket;
	int ret;

	pthread_mutex_unlock(&stream->lock);
	ret = ops_of(stream)->wait(stream->queue, ticket);
	pthread_mutex_lock(&stream->lock);

	error_keep(&stream->error, ret);
	while (!list_empty(&stream->flights) &&
	       list_first(&stream->flights, struct flight, link)->ticket <= ticket)
		land_first(stream);
}

static void wait_for_storage(struct gmm_stream *stream, const struct storage *s)
{
	for (struct list *at = stream->flights.prev; at != &stream->flights; at = at->prev) {
		struct flight *flight = container_of(at, struct flight, link);

		if (!s || job_reaches(flight->job, s)) {
			wait_for_flight(stream, flight);
			return;
		}
	}
}

static int submit(struct gmm_stream *stream, struct job *job)
{
	struct flight *flight = malloc(sizeof(*flight));
	int ret;

	if (!flight)
		return no_memory();
	if (++stream->submissions % POLL_EVERY == 0)
		land_finished(stream);

	for (size_t i = 0; i < job->written.count; i++)
		storage_written(job->written.at[i]);

	flight->job = job_get(job);
	ret = ops_of(stream)->submit(stream->queue, &job->batch, &flight->ticket);
	list_add_tail(&flight->link, &stream->flights);
	return ret;
}

/* A recorded operation is resolved too, so that it is refused where the eager one would be. */
static int run_or_record(struct gmm_stream *stream, struct op *op)
{
	struct job *job;
	int ret = job_create(stream->gmm, stream->queue, &job);

	if (ret)
		return ret;
	ret = job_add(job, op, NULL);
	if (!ret && !stream->capturing) {
		ret = job_seal(job);
		if (!ret)
			ret = submit(stream, job);
	}
	job_put(job);
	return ret;
}

int stream_queue(struct gmm_stream *stream, struct op *op, int err)
{
	pthread_mutex_lock(&stream->lock);
	if (!err)
		err = run_or_record(stream, op);
	if (stream->capturing)
		error_keep(&stream->capture_error, err);
	if (stream->capturing && !err)
		list_add_tail(&op->link, &stream->captured);
	else
		free(op);
	pthread_mutex_unlock(&stream->lock);
	return err;
}

int stream_replay(struct gmm_stream *stream, struct job *job)
{
	int ret;

	pthread_mutex_lock(&stream->lock);
	if (stream->capturing) {
		ret = fail(-EBUSY, "a graph cannot be launched on a stream that is capturing");
		error_keep(&stream->capture_error, ret);
	} else {
		ret = submit(stream, job);
	}
	pthread_mutex_unlock(&stream->lock);
	return ret;
}

int stream_begin_capture(struct gmm_stream *stream)
{
	int ret = 0;

	pthread_mutex_lock(&stream->lock);
	if (stream->capturing)
		ret = fail(-EBUSY, "the stream is capturing already");
	else
		stream->capture_error.err = 0;
	stream->capturing = true;
	pthread_mutex_unlock(&stream->lock);
	return ret;
}

int stream_end_capture(struct gmm_stream *stream, struct list *ops)
{
	int ret = 0;

	pthread_mutex_lock(&stream->lock);
	if (!stream->capturing)
		ret = fail(-EINVAL, "the stream is not capturing; call gmm_capture_begin() first");
	else if (error_recall(&stream->capture_error))
		ret = fail_in(stream->capture_error.err, "an operation was refused during capture");
	stream->capturing = false;
	while (!list_empty(&stream->captured))
		list_add_tail(list_shift(&stream->captured), ops);
	pthread_mutex_unlock(&stream->lock);
	return ret;
}

int gmm_stream_sync(struct gmm_stream *stream)
{
	int ret = stream_check(stream);

	if (ret)
		return ret;
	pthread_mutex_lock(&stream->lock);
	if (stream->capturing) {
		ret = fail(-EBUSY, "the stream is capturing, so its operations have not run");
	} else {
		wait_for_storage(stream, NULL);
		ret = error_recall(&stream->error);
		stream->error.err = 0;
	}
	pthread_mutex_unlock(&stream->lock);
	return ret;
}

void streams_poll(struct gmm *gmm)
{
	struct gmm_stream *stream;

	for_each_stream(stream, gmm) {
		pthread_mutex_lock(&stream->lock);
		land_finished(stream);
		pthread_mutex_unlock(&stream->lock);
	}
}

void streams_wait_for(struct gmm *gmm, const struct storage *s)
{
	struct gmm_stream *stream;

	for_each_stream(stream, gmm) {
		pthread_mutex_lock(&stream->lock);
		wait_for_storage(stream, s);
		pthread_mutex_unlock(&stream->lock);
	}
}

int streams_error(struct gmm *gmm)
{
	struct gmm_stream *stream;
	int ret = 0;

	for_each_stream(stream, gmm) {
		pthread_mutex_lock(&stream->lock);
		if (!ret)
			ret = error_recall(&stream->error);
		pthread_mutex_unlock(&stream->lock);
	}
	return ret;
}

/* Under gmm.lock. */
static int find_or_add(struct gmm *gmm, struct gmm_stream **out)
{
	struct gmm_stream *stream;
	int ret;

	for_each_stream(stream, gmm) {
		if (!stream->in_use) {
			*out = stream;
			return 0;
		}
	}

	stream = calloc(1, sizeof(*stream));
	if (!stream)
		return no_memory();
	ret = gmm->device->ops->queue_create(gmm->device, &stream->queue);
	if (ret) {
		free(stream);
		return ret;
	}
	stream->gmm = gmm;
	pthread_mutex_init(&stream->lock, NULL);
	list_init(&stream->flights);
	list_init(&stream->captured);
	stream->next = gmm->streams;
	store_release(&gmm->streams, stream);
	*out = stream;
	return 0;
}

int gmm_stream_create(struct gmm *gmm, const struct gmm_stream_opts *theirs,
		      struct gmm_stream **out)
{
	struct gmm_stream_opts opts = {};
	int ret = context_check(gmm);

	if (!ret)
		ret = opts_read(&opts, theirs);
	if (ret)
		return ret;
	if (!out)
		return fail_null();

	pthread_mutex_lock(&gmm->lock);
	ret = find_or_add(gmm, out);
	if (!ret)
		(*out)->in_use = true;
	pthread_mutex_unlock(&gmm->lock);
	return ret;
}

void gmm_stream_destroy(struct gmm_stream *stream)
{
	if (!stream || context_inherited(stream->gmm))
		return;

	pthread_mutex_lock(&stream->lock);
	wait_for_storage(stream, NULL);
	stream->error.err = 0;
	stream->capturing = false;
	ops_free(&stream->captured);
	pthread_mutex_unlock(&stream->lock);

	pthread_mutex_lock(&stream->gmm->lock);
	stream->in_use = false;
	pthread_mutex_unlock(&stream->gmm->lock);
}

void streams_close(struct gmm *gmm)
{
	struct gmm_stream *stream;

	while ((stream = gmm->streams)) {
		gmm_stream_destroy(stream);
		gmm->streams = stream->next;
		ops_of(stream)->queue_destroy(stream->queue);
		free(stream);
	}
}
