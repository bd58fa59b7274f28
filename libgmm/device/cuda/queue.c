// SPDX-License-Identifier: MIT
/*
 * A queue is a CUstream. A submission records no event: one is recorded at the stream's tail only
 * when a caller polls or waits for a ticket that no event covers yet.
 *
 * On a shared stream the event is recorded at once. By the time of the poll the application may be
 * capturing the stream, and then only an older event can be queried without invalidating the
 * capture.
 */
#include "core/list.h"
#include "device/cuda/batch.h"

/* With this many events, try to reuse a completed one before creating another. */
#define EVENT_REUSE_THRESHOLD 32

struct queue_event {
	struct list link;
	CUevent handle;
	uint64_t ticket;
};

struct cuda_queue {
	struct queue base;
	struct cuda_device *dev;
	CUstream own;
	pthread_mutex_t lock; /* protects the rest, and keeps a batch's steps together */
	CUstream stream;
	bool shared;
	uint64_t submitted, finished;
	struct list events; /* recorded, in ticket order */
	struct list free_events;
	size_t nr_events; /* in both lists */
	struct cuda_staging *staging;
};

static struct cuda_queue *to_queue(struct queue *queue)
{
	return container_of(queue, struct cuda_queue, base);
}

static int cuda_queue_create(struct device *device, struct queue **out)
{
	struct cuda_queue *q = calloc(1, sizeof(*q));
	int ret;

	if (!q)
		return no_memory();
	q->base.device = device;
	q->dev = to_cuda(device);
	pthread_mutex_init(&q->lock, NULL);
	list_init(&q->events);
	list_init(&q->free_events);

	ret = cuda_do(q->dev, StreamCreate, &q->own, CU_STREAM_NON_BLOCKING);
	if (ret) {
		free(q);
		return ret;
	}
	q->stream = q->own;
	*out = &q->base;
	return 0;
}

static void destroy_events(struct cuda_queue *q, struct list *events)
{
	struct queue_event *ev;

	while ((ev = list_pop(events, struct queue_event, link))) {
		cuda_release(q->dev, EventDestroy, ev->handle);
		free(ev);
	}
}

static void cuda_queue_destroy(struct queue *queue)
{
	struct cuda_queue *q = to_queue(queue);

	destroy_events(q, &q->events);
	destroy_events(q, &q->free_events);
	cuda_release(q->dev, StreamDestroy, q->own);
	cuda_staging_destroy(q->dev, q->staging);
	free(q);
}

static int cuda_prepare(struct device *device, struct batch *batch, struct queue *queue)
{
	struct cuda_queue *q;

	if (!queue)
		return cuda_batch_create(to_cuda(device), batch, NULL);
	q = to_queue(queue);
	return with_lock(&q->lock, cuda_batch_create(q->dev, batch, &q->staging));
}

static void cuda_unprepare(struct device *device, struct batch *batch)
{
	cuda_batch_destroy(batch->prepared);
}

/* Whether a CUDA capture is in progress on the stream. Caller holds q->lock. */
static bool is_capturing(struct cuda_queue *q)
{
	CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;

	if (!q->shared)
		return false;
	/* The legacy stream returns an error while a blocking stream is being captured. */
	if (cuda_retry_once(cuda_call(q->dev, StreamIsCapturing, q->stream, &status)) ==
	    CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
		return true;
	return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

static int fail_capturing(void)
{
	return fail(-EBUSY, "a CUDA capture is in progress on the stream; end it first");
}

/* Notes that @ticket has finished, and recycles the events up to it. Caller holds q->lock. */
static void advance(struct cuda_queue *q, uint64_t ticket)
{
	q->finished = max_u64(q->finished, ticket);
	while (!list_empty(&q->events) &&
	       list_first(&q->events, struct queue_event, link)->ticket <= q->finished)
		list_add(list_shift(&q->events), &q->free_events);
}

/* Returns an unused event, or NULL on failure. Caller holds q->lock. */
static struct queue_event *alloc_event(struct cuda_queue *q)
{
	struct queue_event *ev = list_first(&q->events, struct queue_event, link);

	/* A caller that waits through CUDA never polls, and events would accumulate. */
	if (list_empty(&q->free_events) && q->nr_events >= EVENT_REUSE_THRESHOLD &&
	    !cuda_call(q->dev, EventQuery, ev->handle))
		advance(q, ev->ticket);

	ev = list_pop(&q->free_events, struct queue_event, link);
	if (ev)
		return ev;
	ev = malloc(sizeof(*ev));
	if (ev && !cuda_retry_once(
			  cuda_call(q->dev, EventCreate, &ev->handle, CU_EVENT_DISABLE_TIMING))) {
		q->nr_events++;
		return ev;
	}
	free(ev);
	return NULL;
}

/* Records an event for the latest ticket, or returns NULL if it cannot. Caller holds q->lock. */
static struct queue_event *record_event(struct cuda_queue *q)
{
	struct queue_event *ev = is_capturing(q) ? NULL : alloc_event(q);

	if (!ev)
		return NULL;
	/* If a capture has just begun it got the event, which then says nothing of earlier work. */
	if (cuda_retry_once(cuda_call(q->dev, EventRecord, ev->handle, q->stream)) ||
	    is_capturing(q)) {
		list_add(&ev->link, &q->free_events);
		return NULL;
	}
	ev->ticket = q->submitted;
	list_add_tail(&ev->link, &q->events);
	return ev;
}

/*
 * Finds the first event that covers @ticket: usually the oldest or a new one. Caller holds q->lock.
 */
static struct queue_event *find_event(struct cuda_queue *q, uint64_t ticket)
{
	struct queue_event *oldest = list_first(&q->events, struct queue_event, link),
			   *found = NULL;

	if (!list_empty(&q->events) && oldest->ticket >= ticket)
		return oldest;
	for (struct list *at = q->events.prev; at != &q->events; at = at->prev) {
		struct queue_event *ev = container_of(at, struct queue_event, link);

		if (ev->ticket < ticket)
			break;
		found = ev;
	}
	return found;
}

/*
 * Returns an event that covers @ticket, or NULL if the ticket has finished or no event can be
 * recorded. Caller holds q->lock.
 */
static struct queue_event *event_for(struct cuda_queue *q, uint64_t ticket)
{
	struct queue_event *ev;

	if (q->finished >= ticket)
		return NULL;
	ev = find_event(q, ticket);
	if (ev)
		return ev;

	/* A new event takes a while to complete, even on an idle stream. */
	if (q->shared || cuda_call(q->dev, StreamQuery, q->stream))
		return record_event(q);
	advance(q, q->submitted);
	return NULL;
}

static int cuda_queue_adopt(struct queue *queue, void *native)
{
	struct cuda_queue *q = to_queue(queue);
	CUcontext context;
	int ret;

	if (native == CU_STREAM_PER_THREAD)
		return fail(-EINVAL, "CU_STREAM_PER_THREAD is a different stream on each thread");
	ret = cuda_do(q->dev, StreamGetCtx, native, &context);
	if (ret)
		return ret;
	if (context != q->dev->context)
		return fail(-EXDEV, "it does not belong to the primary context of %s",
			    queue->device->name);

	pthread_mutex_lock(&q->lock);
	q->stream = native;
	q->shared = true;
	pthread_mutex_unlock(&q->lock);
	return 0;
}

static void *cuda_queue_share(struct queue *queue)
{
	struct cuda_queue *q = to_queue(queue);
	CUstream stream;

	pthread_mutex_lock(&q->lock);
	if (!q->shared)
		event_for(q, q->submitted);
	q->shared = true;
	stream = q->stream;
	pthread_mutex_unlock(&q->lock);
	return stream;
}

static void cuda_queue_unshare(struct queue *queue)
{
	struct cuda_queue *q = to_queue(queue);

	pthread_mutex_lock(&q->lock);
	q->stream = q->own;
	q->shared = false;
	pthread_mutex_unlock(&q->lock);
}

static int cuda_queue_ready(struct queue *queue)
{
	struct cuda_queue *q = to_queue(queue);

	return with_lock(&q->lock, is_capturing(q)) ? fail_capturing() : 0;
}

static int cuda_queue_guard(struct queue *queue)
{
	struct cuda_queue *q = to_queue(queue);

	return with_lock(&q->lock, cuda_guard_capture(q->dev, q->stream));
}

static int cuda_queue_unguard(struct queue *queue)
{
	struct cuda_queue *q = to_queue(queue);

	return with_lock(&q->lock, cuda_unguard_capture(q->dev, q->stream));
}

static int cuda_submit(struct queue *queue, struct batch *batch, uint64_t *ticket)
{
	struct cuda_queue *q = to_queue(queue);
	int ret;

	pthread_mutex_lock(&q->lock);
	ret = cuda_batch_launch(batch->prepared, q->stream);
	*ticket = ++q->submitted;
	if (q->shared)
		record_event(q);
	pthread_mutex_unlock(&q->lock);
	return ret;
}

static uint64_t cuda_record(struct queue *queue)
{
	struct cuda_queue *q = to_queue(queue);
	uint64_t ticket;

	pthread_mutex_lock(&q->lock);
	ticket = ++q->submitted;
	record_event(q);
	pthread_mutex_unlock(&q->lock);
	return ticket;
}

/*
 * Returns whether *@ticket has finished. Sets *@event to the event that covers it, if event_for()
 * finds one, and then raises *@ticket to that event's ticket. Otherwise *@event is NULL.
 */
static bool has_finished(struct cuda_queue *q, uint64_t *ticket, CUevent *event)
{
	struct queue_event *ev;
	bool finished;

	pthread_mutex_lock(&q->lock);
	ev = event_for(q, *ticket);
	finished = q->finished >= *ticket;
	*event = ev ? ev->handle : NULL;
	if (ev)
		*ticket = ev->ticket;
	pthread_mutex_unlock(&q->lock);
	return finished;
}

/* A failure of an event does not mean that the work has stopped, so fall back on the stream. */
static int wait_for_stream(struct cuda_queue *q)
{
	CUstream stream;
	bool busy;

	pthread_mutex_lock(&q->lock);
	busy = is_capturing(q);
	stream = q->stream;
	pthread_mutex_unlock(&q->lock);
	if (busy)
		return fail_capturing();
	return cuda_errno(q->dev, "cuStreamSynchronize",
			  cuda_retry_once(cuda_call(q->dev, StreamSynchronize, stream)));
}

/*
 * Returns as device_queue_ops.poll() does, or -EBUSY. The lock is not held during the driver call,
 * so the event may be recorded again meanwhile. That happens only after its ticket has finished, so
 * the answer can be late but never early.
 */
static int query_ticket(struct cuda_queue *q, uint64_t ticket, bool wait)
{
	CUresult result = CUDA_ERROR_UNKNOWN;
	CUevent event;
	int ret;

	if (has_finished(q, &ticket, &event))
		return 1;
	if (event)
		result = wait ? cuda_call(q->dev, EventSynchronize, event) :
				cuda_call(q->dev, EventQuery, event);
	if (result == CUDA_ERROR_NOT_READY)
		return 0;
	if (result) {
		ret = cuda_fault(&q->dev->base) ?: wait_for_stream(q);
		if (ret)
			return ret;
	}

	pthread_mutex_lock(&q->lock);
	advance(q, ticket);
	pthread_mutex_unlock(&q->lock);
	return 1;
}

static int cuda_poll(struct queue *queue, uint64_t ticket)
{
	int ret = query_ticket(to_queue(queue), ticket, false);

	return ret == -EBUSY ? 0 : ret;
}

static int cuda_wait(struct queue *queue, uint64_t ticket)
{
	int ret = query_ticket(to_queue(queue), ticket, true);

	return ret < 0 ? ret : 0;
}

static int cuda_add_dependency(struct queue *queue, struct queue *other, uint64_t ticket)
{
	struct cuda_queue *q = to_queue(queue);
	CUevent event;

	if (has_finished(to_queue(other), &ticket, &event))
		return 0;
	if (!event)
		return cuda_wait(other, ticket);

	return with_lock(&q->lock, cuda_do(q->dev, StreamWaitEvent, q->stream, event, 0));
}

const struct device_queue_ops cuda_queue_ops = {
	.create = cuda_queue_create,
	.destroy = cuda_queue_destroy,
	.submit = cuda_submit,
	.record = cuda_record,
	.add_dependency = cuda_add_dependency,
	.poll = cuda_poll,
	.wait = cuda_wait,
	.adopt = cuda_queue_adopt,
	.share = cuda_queue_share,
	.unshare = cuda_queue_unshare,
	.ready = cuda_queue_ready,
	.guard_capture = cuda_queue_guard,
	.unguard_capture = cuda_queue_unguard,
	.prepare = cuda_prepare,
	.unprepare = cuda_unprepare,
	.drop_executable = cuda_exec_put,
};
