// SPDX-License-Identifier: MIT
#include "core/opts.h"
#include "pool/reclaim.h"
#include "stream/stream.h"
#include "stream/back_pressure.h"
#include "context/hooks.h"

int stream_check(const struct gmm_stream *stream)
{
	return stream ? context_check(stream->gmm) : fail(-EINVAL, "the stream is NULL");
}

int stream_ready(struct gmm_stream *stream)
{
	int ret = device_fault(stream->gmm->device);

	return ret || !stream->shared ? ret : queue_ready(stream->queue);
}

int stream_error(struct gmm_stream *stream)
{
	int ret = device_fault(stream->gmm->device);

	return ret ? ret : error_restore(&stream->error);
}

int stream_refuse(struct gmm_stream *stream, const char *why)
{
	return capture_invalidate(stream->capture, fail(-EBUSY, "%s", why));
}

/* *@may_retry says whether it failed in the backend, before any of it was queued. */
static int run(struct gmm_stream *stream, const struct op *op, bool *may_retry)
{
	struct job *job;
	int ret = stream_ready(stream);

	if (!ret)
		ret = job_create(stream->gmm, stream->queue, &job);
	if (ret)
		return ret;
	ret = job_add(job, op, NULL) ?: job_check_reads(job);
	if (!ret) {
		ret = job_seal(job);
		*may_retry = ret == -ENOMEM;
	}
	if (!ret)
		ret = stream_submit(stream, job);
	if (!ret)
		call_trace_hook(op_queued, op);
	job_put(job);
	return ret;
}

/* Returns 1 if a capture has taken ownership of @op. */
static int record_or_run(struct gmm_stream *stream, struct op *op, int err, bool *may_retry)
{
	bool recorded;

	pthread_mutex_lock(&stream->lock);
	if (!err)
		err = stream->capture ? capture_record(stream, op) : run(stream, op, may_retry);
	recorded = stream->capture && !capture_invalidate(stream->capture, err);
	if (!err && !recorded)
		back_pressure_on_submit(stream);
	pthread_mutex_unlock(&stream->lock);
	return recorded ? 1 : err;
}

int stream_queue(struct gmm_stream *stream, struct op *op, int err)
{
	unsigned int step = 0;
	bool may_retry;
	int ret;

	do {
		may_retry = false;
		ret = record_or_run(stream, op, err, &may_retry);
	} while (unlikely(may_retry) && reclaim_step(stream->gmm, GMM_DEVICE, 0, &step));
	if (ret > 0)
		return 0;
	op_free(op);
	return ret;
}

int stream_state(struct gmm_stream *stream, bool *capturing)
{
	int ret;

	pthread_mutex_lock(&stream->lock);
	*capturing = stream->capture;
	ret = *capturing ? 0 : stream_ready(stream);
	pthread_mutex_unlock(&stream->lock);
	return ret;
}

int stream_replay(struct gmm_stream *stream, struct job *job, uint64_t *ticket)
{
	int ret;

	pthread_mutex_lock(&stream->lock);
	if (stream->capture)
		ret = stream_refuse(stream,
				    "a graph cannot be launched on a stream that is capturing");
	else
		ret = stream_ready(stream);
	if (!ret) {
		ret = stream_submit(stream, job);
		*ticket = stream->last;
	}
	if (!ret)
		back_pressure_on_submit(stream);
	pthread_mutex_unlock(&stream->lock);
	return ret;
}

/* Caller holds the stream's lock. */
static int drain(struct gmm_stream *stream)
{
	int ret = stream->shared ? queue_ready(stream->queue) : 0;

	return ret ? ret : stream_wait_through(stream, stream_tail(stream));
}

int gmm_stream_sync(struct gmm_stream *stream)
{
	int ret = stream_check(stream);

	if (ret)
		return ret;
	pthread_mutex_lock(&stream->lock);
	if (stream->capture)
		ret = fail(-EBUSY, "the stream is capturing, so its operations have not run");
	else
		ret = drain(stream);
	if (!ret) {
		ret = stream_error(stream);
		stream->error.err = 0;
	}
	pthread_mutex_unlock(&stream->lock);
	return ret;
}

int stream_pending_error(struct gmm *gmm)
{
	struct gmm_stream *stream;
	int ret = device_fault(gmm->device);

	for_each_stream(stream, gmm) {
		pthread_mutex_lock(&stream->lock);
		if (!ret)
			ret = error_restore(&stream->error);
		pthread_mutex_unlock(&stream->lock);
	}
	return ret;
}

/* Caller holds gmm.lock. */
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
	ret = gmm->device->queues->create(gmm->device, &stream->queue);
	if (ret) {
		free(stream);
		return ret;
	}
	stream->gmm = gmm;
	pthread_mutex_init(&stream->lock, NULL);
	list_init(&stream->submissions);
	heap_init(&stream->heap);
	stream->next = gmm->streams;
	store_release(&gmm->streams, stream);
	*out = stream;
	return 0;
}

int gmm_stream_create(struct gmm *gmm, const struct gmm_stream_opts *theirs,
		      struct gmm_stream **out)
{
	struct gmm_stream_opts opts = {};
	int ret = context_check(gmm) ?: opts_read(&opts, theirs);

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

static int check_gpu(const struct gmm *gmm)
{
	if (!gmm->device->is_gpu)
		return fail(-EOPNOTSUPP, "the host backend has no CUDA streams");
	return 0;
}

int gmm_stream_adopt(struct gmm *gmm, void *custream, struct gmm_stream **out)
{
	struct gmm_stream *stream;
	int ret = context_check(gmm);

	if (!ret)
		ret = out ? check_gpu(gmm) : fail_null();
	if (!ret)
		ret = gmm_stream_create(gmm, NULL, &stream);
	if (ret)
		return ret;

	pthread_mutex_lock(&stream->lock);
	ret = stream_ops(stream)->adopt(stream->queue, custream);
	stream->shared = !ret;
	pthread_mutex_unlock(&stream->lock);
	if (ret) {
		gmm_stream_destroy(stream);
		return fail_in(ret, "cannot adopt stream %p", custream);
	}
	*out = stream;
	return 0;
}

int gmm_stream_handle(struct gmm_stream *stream, void **custream)
{
	int ret = stream_check(stream);

	if (!ret)
		ret = custream ? check_gpu(stream->gmm) : fail_null();
	if (ret)
		return ret;
	pthread_mutex_lock(&stream->lock);
	*custream = stream_ops(stream)->share(stream->queue);
	stream->shared = true;
	if (stream->capture)
		ret = capture_invalidate(stream->capture, capture_guard_stream(stream));
	pthread_mutex_unlock(&stream->lock);
	return ret;
}

/* Caller holds the lock of the stream, which is idle. */
static void reset_and_unlock(struct gmm_stream *stream)
{
	if (stream->shared)
		stream_ops(stream)->unshare(stream->queue);
	stream->shared = false;
	stream->generation++;
	stream->error.err = 0;
	pthread_mutex_unlock(&stream->lock);
}

int gmm_stream_destroy(struct gmm_stream *stream)
{
	int ret;

	if (!stream || context_inherited(stream->gmm))
		return 0;

	capture_abandon(stream);
	pthread_mutex_lock(&stream->lock);
	ret = drain(stream);
	if (ret) {
		pthread_mutex_unlock(&stream->lock);
		return ret;
	}
	reset_and_unlock(stream);

	pthread_mutex_lock(&stream->gmm->lock);
	stream->in_use = false;
	pthread_mutex_unlock(&stream->gmm->lock);
	return 0;
}

void stream_stop_all(struct gmm *gmm)
{
	struct gmm_stream *stream;

	for_each_stream(stream, gmm) {
		capture_abandon(stream);
		pthread_mutex_lock(&stream->lock);
		/* Takes a new ticket, since a wait for another queue has none of its own. */
		stream->last = stream_ops(stream)->record(stream->queue);
		stream_wait_idle(stream);
		stream_retire_through(stream, stream->last);
		reset_and_unlock(stream);
	}
}

void stream_destroy_all(struct gmm *gmm)
{
	struct gmm_stream *stream;

	while ((stream = gmm->streams)) {
		gmm->streams = stream->next;
		stream_ops(stream)->destroy(stream->queue);
		free(stream);
	}
}
