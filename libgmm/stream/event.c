// SPDX-License-Identifier: MIT
/* An event is a ticket of its stream's queue, or else a point in a capture. */
#include "stream/stream.h"

static int event_check(const struct gmm_event *event)
{
	int ret;

	if (!event)
		return fail(-EINVAL, "the event is NULL");
	if (!event->stream)
		return 0;
	ret = stream_check(event->stream);
	if (!ret && !point_is_captured(event->point) && event->point > event->stream->last)
		return fail(-EINVAL, "the event is not from gmm_event_record()");
	return ret;
}

/* Caller holds the stream's lock. */
static int mark(struct gmm_stream *stream, uint64_t *point)
{
	int ret;

	if (stream->capture)
		return capture_invalidate(stream->capture, capture_mark(stream, point));
	ret = stream_ready(stream);
	if (ret)
		return ret;
	*point = stream_ops(stream)->record(stream->queue);
	stream->last = *point;
	return 0;
}

int gmm_event_record(struct gmm_stream *stream, struct gmm_event *out)
{
	int ret = stream_check(stream);
	uint64_t point;

	if (ret)
		return ret;
	if (!out)
		return fail_null();

	ret = with_lock(&stream->lock, mark(stream, &point));
	if (!ret)
		*out = (struct gmm_event){ stream, point };
	return ret;
}

int gmm_stream_wait(struct gmm_stream *stream, const struct gmm_event *event)
{
	struct gmm_stream *leader;
	int ret = stream_check(stream) ?: event_check(event);

	if (ret)
		return ret;
	if (event->stream && point_is_captured(event->point))
		return capture_follow(stream, event);

	pthread_mutex_lock(&stream->lock);
	leader = event->stream == stream ? NULL : event->stream;
	if (stream->capture && event->stream)
		ret = stream_refuse(stream, "a graph cannot wait for work outside its capture");
	else if (!stream->capture)
		ret = stream_ready(stream);
	if (!ret && leader && can_follow(stream->gmm->device, leader->gmm->device)) {
		ret = stream_ops(stream)->add_dependency(stream->queue, leader->queue,
							 event->point);
		stream->last = stream_ops(stream)->record(stream->queue);
		leader = NULL;
	}
	pthread_mutex_unlock(&stream->lock);
	return ret || !leader ? ret : stream_ops(leader)->wait(leader->queue, event->point);
}

static int complete(const struct gmm_event *event, bool wait)
{
	struct gmm_stream *stream;
	int ret = event_check(event);

	if (ret || !event->stream)
		return ret;
	if (point_is_captured(event->point))
		return fail(-EBUSY, "the event was recorded in a capture, and marks no work");
	stream = event->stream;
	if (!wait && !stream_ops(stream)->poll(stream->queue, event->point))
		return fail(-EAGAIN, "the event has not completed yet");

	return with_lock(&stream->lock,
			 stream_wait_through(stream, event->point) ?: stream_error(stream));
}

int gmm_event_poll(const struct gmm_event *event)
{
	return complete(event, false);
}

int gmm_event_sync(const struct gmm_event *event)
{
	return complete(event, true);
}

int gmm_device_sync(struct gmm *gmm)
{
	int ret = context_check(gmm);

	if (!ret && gmm->device->is_gpu)
		ret = gmm->device->ops->synchronize(gmm->device);
	if (!ret)
		stream_wait_all(gmm);
	return ret;
}
