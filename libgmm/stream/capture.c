// SPDX-License-Identifier: MIT
/* Streams that begin, join and leave a capture. */
#include "stream/stream.h"

void capture_put(struct capture *capture)
{
	if (!capture || --capture->refs)
		return;
	for (size_t i = 0; i < capture->ops.count; i++)
		op_free(capture->ops.at[i]);
	for (size_t i = 0; i < capture->events.count; i++)
		free(capture->events.at[i].frontier.at);
	free(capture->members.at);
	free(capture->ops.at);
	free(capture->events.at);
	free(capture->scratch.at);
	free(capture);
}

int capture_invalidate(struct capture *capture, int err)
{
	if (err && capture) {
		pthread_mutex_lock(&capture->lock);
		error_save(&capture->error, err);
		pthread_mutex_unlock(&capture->lock);
	}
	return err;
}

int capture_guard_stream(struct gmm_stream *stream)
{
	int ret;

	if (!stream->shared || stream->guarded)
		return 0;
	ret = stream_ops(stream)->guard_capture(stream->queue);
	stream->guarded = !ret;
	return ret;
}

/* Caller holds the stream's lock and the capture's. */
static int join(struct gmm_stream *stream, struct capture *capture)
{
	int ret = vec_reserve(&capture->members, capture->members.count + 1);

	if (!ret && stream->shared)
		ret = queue_ready(stream->queue);
	if (!ret)
		ret = capture_guard_stream(stream);
	if (ret)
		return ret;
	capture->refs++;
	stream->capture = capture;
	stream->chain = capture->members.count;
	capture->members.at[capture->members.count++] = stream;
	return 0;
}

/* The caller has a reference of its own. */
static void leave(struct gmm_stream *stream, struct capture *capture)
{
	pthread_mutex_lock(&stream->lock);
	if (stream->capture == capture) {
		if (stream->guarded)
			capture_invalidate(capture,
					   stream_ops(stream)->unguard_capture(stream->queue));
		free(stream->frontier.at);
		stream->frontier = (struct frontier){};
		stream->guarded = false;
		stream->capture = NULL;
		capture->refs--;
	}
	pthread_mutex_unlock(&stream->lock);
}

static struct capture *capture_of(struct gmm_stream *stream)
{
	struct capture *capture;

	pthread_mutex_lock(&stream->lock);
	capture = stream->capture;
	if (capture)
		capture->refs++;
	pthread_mutex_unlock(&stream->lock);
	return capture;
}

int capture_begin(struct gmm_stream *stream)
{
	struct capture *capture = calloc(1, sizeof(*capture));
	int ret;

	if (!capture)
		return no_memory();
	capture->refs = 1;
	capture->origin = stream;
	pthread_mutex_init(&capture->lock, NULL);

	pthread_mutex_lock(&stream->lock);
	ret = stream->capture ? fail(-EBUSY, "the stream is capturing already") :
				join(stream, capture);
	pthread_mutex_unlock(&stream->lock);
	capture_put(capture);
	return ret;
}

/* Ends the capture. Returns false if another thread already has. */
static bool finish(struct capture *capture)
{
	bool first;

	pthread_mutex_lock(&capture->lock);
	first = !capture->ended;
	capture->ended = true;
	pthread_mutex_unlock(&capture->lock);

	for (size_t i = 0; first && i < capture->members.count; i++)
		leave(capture->members.at[i], capture);
	return first;
}

int capture_end(struct gmm_stream *stream, struct capture **out)
{
	struct capture *capture = capture_of(stream);
	int ret;

	if (!capture)
		return fail(-EINVAL, "the stream is not capturing; call gmm_capture_begin() first");
	if (capture->origin != stream || !finish(capture)) {
		capture_put(capture);
		return fail(-EINVAL, "a capture ends once, on the stream that began it");
	}

	*out = capture;
	ret = with_lock(&capture->lock, error_restore(&capture->error));
	return ret ? fail_in(ret, "an operation was refused during capture") : 0;
}

void capture_abandon(struct gmm_stream *stream)
{
	struct capture *capture = capture_of(stream);

	if (!capture)
		return;
	if (capture->origin == stream)
		finish(capture);
	leave(stream, capture);
	capture_put(capture);
}

static int merge(struct frontier *into, const struct frontier *from)
{
	struct frontier both = { new_array(into->count + from->count, sizeof(size_t)) };

	if (!both.at)
		return no_memory();
	for (size_t i = 0, j = 0; i < into->count || j < from->count;) {
		size_t ours = i < into->count ? into->at[i] : SIZE_MAX;
		size_t theirs = j < from->count ? from->at[j] : SIZE_MAX;

		both.at[both.count++] = min_u64(ours, theirs);
		i += ours <= theirs;
		j += theirs <= ours;
	}
	free(into->at);
	*into = both;
	return 0;
}

int capture_mark(struct gmm_stream *stream, uint64_t *point)
{
	static _Atomic uint64_t last_point = (uint64_t)1 << 63;
	struct capture *capture = stream->capture;
	struct capture_event event = {};
	int ret = merge(&event.frontier, &stream->frontier);

	if (ret)
		return ret;
	pthread_mutex_lock(&capture->lock);
	*point = event.point = ++last_point;
	ret = vec_push(&capture->events, event);
	pthread_mutex_unlock(&capture->lock);
	if (ret)
		free(event.frontier.at);
	return ret;
}

static int fail_ended(void)
{
	return fail(-EINVAL, "the event was recorded in a capture that has ended");
}

/* Makes the stream depend on a captured event. Caller holds the stream's lock and the capture's. */
static int follow(struct gmm_stream *stream, struct capture *capture, uint64_t point)
{
	const struct capture_event *event = NULL;
	int ret = 0;

	if (!capture->ended && capture->events.count)
		event = bsearch(&point, capture->events.at, capture->events.count, sizeof(*event),
				by_first_u64);
	if (!event)
		return fail_ended();

	if (stream->gmm != capture->origin->gmm)
		ret = fail(-EINVAL, "the event belongs to a capture in another context");
	else if (!stream->capture)
		ret = join(stream, capture);
	else if (stream->capture != capture)
		ret = fail(-EBUSY, "the stream and the event belong to different captures");
	if (!ret)
		ret = merge(&stream->frontier, &event->frontier);
	/* The graph would lack what the stream does next. */
	error_save(&capture->error, ret);
	return ret;
}

int capture_follow(struct gmm_stream *stream, const struct gmm_event *event)
{
	struct capture *capture = capture_of(event->stream);
	int ret;

	pthread_mutex_lock(&stream->lock);
	if (capture) {
		ret = with_lock(&capture->lock, follow(stream, capture, event->point));
	} else {
		ret = fail_ended();
	}
	capture_invalidate(stream->capture, ret);
	pthread_mutex_unlock(&stream->lock);
	capture_put(capture);
	return ret;
}
