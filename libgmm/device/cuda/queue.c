// SPDX-License-Identifier: MIT
/*
 * A queue is a CUstream. A submission records no event: a *mark* is put at the
 * stream's tail only when somebody asks about a ticket that none covers yet.
 *
 * A shared stream is marked at once instead. By the time that somebody asks, the
 * application may be capturing it, and then only an older event can be asked
 * about without ruining the capture.
 */
#include <pthread.h>

#include "core/list.h"
#include "device/cuda/program.h"
#include "device/cuda/queue.h"
#include "device/cuda/capture_guard.h"

#define FEW_MARKS 32

struct mark {
	struct list link;
	CUevent event;
	uint64_t ticket;
};

struct cuda_queue {
	struct queue base;
	struct cuda_device *dev;
	CUstream own;
	pthread_mutex_t lock; /* guards the rest, and keeps a batch's steps together */
	CUstream stream;
	bool shared;
	uint64_t submitted, finished;
	struct list marks; /* recorded, by rising ticket */
	struct list spare_marks;
	size_t nr_marks; /* in both */
	void *stage;
};

static struct cuda_queue *to_queue(struct queue *queue)
{
	return container_of(queue, struct cuda_queue, base);
}

int cuda_queue_create(struct device *device, struct queue **out)
{
	struct cuda_queue *q = calloc(1, sizeof(*q));
	int ret;

	if (!q)
		return no_memory();
	q->base.device = device;
	q->dev = to_cuda(device);
	pthread_mutex_init(&q->lock, NULL);
	list_init(&q->marks);
	list_init(&q->spare_marks);

	ret = cuda_do(q->dev, StreamCreate, &q->own, CU_STREAM_NON_BLOCKING);
	if (ret) {
		free(q);
		return ret;
	}
	q->stream = q->own;
	*out = &q->base;
	return 0;
}

static void destroy_marks(struct cuda_queue *q, struct list *marks)
{
	struct mark *mark;

	while ((mark = list_pop(marks, struct mark, link))) {
		cuda_release(q->dev, EventDestroy, mark->event);
		free(mark);
	}
}

void cuda_queue_destroy(struct queue *queue)
{
	struct cuda_queue *q = to_queue(queue);

	destroy_marks(q, &q->marks);
	destroy_marks(q, &q->spare_marks);
	cuda_release(q->dev, StreamDestroy, q->own);
	stage_destroy(q->dev, q->stage);
	free(q);
}

static int prepare_replay(struct cuda_device *dev, struct batch *batch, struct program **out)
{
	void *stage = NULL;
	int ret = batch_needs_stage(batch) ? stage_create(dev, &stage) : 0;

	if (!ret)
		ret = program_create(dev, batch, stage, out);
	if (ret) {
		stage_destroy(dev, stage);
		return ret;
	}
	(*out)->own_stage = stage;
	ret = program_instantiate(*out, batch->replay);
	if (ret)
		program_destroy(*out);
	return ret;
}

static int prepare_once(struct cuda_queue *q, struct batch *batch, struct program **out)
{
	int ret = 0;

	pthread_mutex_lock(&q->lock);
	if (!q->stage && batch_needs_stage(batch))
		ret = stage_create(q->dev, &q->stage);
	if (!ret)
		ret = program_create(q->dev, batch, q->stage, out);
	pthread_mutex_unlock(&q->lock);
	return ret;
}

int cuda_prepare(struct device *device, struct batch *batch, struct queue *queue)
{
	struct program *program;
	int ret = queue ? prepare_once(to_queue(queue), batch, &program) :
			  prepare_replay(to_cuda(device), batch, &program);

	if (!ret)
		batch->prepared = program;
	return ret;
}

void cuda_unprepare(struct device *device, struct batch *batch)
{
	program_destroy(batch->prepared);
}

/* These run under the queue's lock. */
static bool captured(struct cuda_queue *q)
{
	CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;

	if (!q->shared)
		return false;
	/* The legacy stream answers with an error while a blocking stream captures. */
	if (cuda_insist(cuda_call(q->dev, StreamIsCapturing, q->stream, &status)) ==
	    CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
		return true;
	return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

static int fail_captured(void)
{
	return fail(-EBUSY, "a CUDA capture is in progress on the stream; end it first");
}

static void advance(struct cuda_queue *q, uint64_t ticket)
{
	q->finished = max_u64(q->finished, ticket);
	while (!list_empty(&q->marks) &&
	       list_first(&q->marks, struct mark, link)->ticket <= q->finished)
		list_add(list_shift(&q->marks), &q->spare_marks);
}

static struct mark *spare_mark(struct cuda_queue *q)
{
	struct mark *mark = list_first(&q->marks, struct mark, link);

	/* A caller that waits in its own way never asks about any, and they would pile up. */
	if (list_empty(&q->spare_marks) && q->nr_marks >= FEW_MARKS &&
	    !cuda_call(q->dev, EventQuery, mark->event))
		advance(q, mark->ticket);

	mark = list_pop(&q->spare_marks, struct mark, link);
	if (mark)
		return mark;
	mark = malloc(sizeof(*mark));
	if (mark &&
	    !cuda_insist(cuda_call(q->dev, EventCreate, &mark->event, CU_EVENT_DISABLE_TIMING))) {
		q->nr_marks++;
		return mark;
	}
	free(mark);
	return NULL;
}

static struct mark *record_mark(struct cuda_queue *q)
{
	struct mark *mark = captured(q) ? NULL : spare_mark(q);

	if (!mark)
		return NULL;
	/* A capture that began just now has the event, which then says nothing of earlier work. */
	if (cuda_insist(cuda_call(q->dev, EventRecord, mark->event, q->stream)) || captured(q)) {
		list_add(&mark->link, &q->spare_marks);
		return NULL;
	}
	mark->ticket = q->submitted;
	list_add_tail(&mark->link, &q->marks);
	return mark;
}

/* The first that covers @ticket, which is mostly the oldest or a recent one. */
static struct mark *find_mark(struct cuda_queue *q, uint64_t ticket)
{
	struct mark *oldest = list_first(&q->marks, struct mark, link), *found = NULL;

	if (!list_empty(&q->marks) && oldest->ticket >= ticket)
		return oldest;
	for (struct list *at = q->marks.prev; at != &q->marks; at = at->prev) {
		struct mark *mark = container_of(at, struct mark, link);

		if (mark->ticket < ticket)
			break;
		found = mark;
	}
	return found;
}

/* NULL if @ticket has finished, or if no mark can be had. */
static struct mark *mark_for(struct cuda_queue *q, uint64_t ticket)
{
	struct mark *mark;

	if (q->finished >= ticket)
		return NULL;
	mark = find_mark(q, ticket);
	if (mark)
		return mark;

	/* A new event takes a while to complete, even on an idle stream. */
	if (q->shared || cuda_call(q->dev, StreamQuery, q->stream))
		return record_mark(q);
	advance(q, q->submitted);
	return NULL;
}

int cuda_queue_adopt(struct queue *queue, void *native)
{
	struct cuda_queue *q = to_queue(queue);
	CUcontext context;
	int ret;

	if (native == CU_STREAM_PER_THREAD)
		return fail(-EINVAL, "CU_STREAM_PER_THREAD is another stream on each thread");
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

void *cuda_queue_share(struct queue *queue)
{
	struct cuda_queue *q = to_queue(queue);
	CUstream stream;

	pthread_mutex_lock(&q->lock);
	if (!q->shared)
		mark_for(q, q->submitted);
	q->shared = true;
	stream = q->stream;
	pthread_mutex_unlock(&q->lock);
	return stream;
}

void cuda_queue_unshare(struct queue *queue)
{
	struct cuda_queue *q = to_queue(queue);

	pthread_mutex_lock(&q->lock);
	q->stream = q->own;
	q->shared = false;
	pthread_mutex_unlock(&q->lock);
}

int cuda_queue_ready(struct queue *queue)
{
	struct cuda_queue *q = to_queue(queue);
	bool busy;

	pthread_mutex_lock(&q->lock);
	busy = captured(q);
	pthread_mutex_unlock(&q->lock);
	return busy ? fail_captured() : 0;
}

static int with_stream(struct cuda_queue *q, typeof(trap_set) *fn)
{
	int ret;

	pthread_mutex_lock(&q->lock);
	ret = fn(q->dev, q->stream);
	pthread_mutex_unlock(&q->lock);
	return ret;
}

int cuda_queue_trap(struct queue *queue)
{
	return with_stream(to_queue(queue), trap_set);
}

int cuda_queue_untrap(struct queue *queue)
{
	return with_stream(to_queue(queue), trap_lift);
}

int cuda_submit(struct queue *queue, struct batch *batch, uint64_t *ticket)
{
	struct cuda_queue *q = to_queue(queue);
	int ret;

	pthread_mutex_lock(&q->lock);
	ret = program_launch(batch->prepared, q->stream);
	*ticket = ++q->submitted;
	if (q->shared)
		record_mark(q);
	pthread_mutex_unlock(&q->lock);
	return ret;
}

uint64_t cuda_mark(struct queue *queue)
{
	struct cuda_queue *q = to_queue(queue);
	uint64_t ticket;

	pthread_mutex_lock(&q->lock);
	ticket = ++q->submitted;
	record_mark(q);
	pthread_mutex_unlock(&q->lock);
	return ticket;
}

/* Finds the event for @ticket, which is NULL as mark_for() says, and raises @ticket to its own. */
static bool has_finished(struct cuda_queue *q, uint64_t *ticket, CUevent *event)
{
	struct mark *mark;
	bool finished;

	pthread_mutex_lock(&q->lock);
	mark = mark_for(q, *ticket);
	finished = q->finished >= *ticket;
	*event = mark ? mark->event : NULL;
	if (mark)
		*ticket = mark->ticket;
	pthread_mutex_unlock(&q->lock);
	return finished;
}

/* Trouble with an event does not mean that the work has stopped. The stream knows. */
static int wait_for_stream(struct cuda_queue *q)
{
	CUstream stream;
	bool busy;

	pthread_mutex_lock(&q->lock);
	busy = captured(q);
	stream = q->stream;
	pthread_mutex_unlock(&q->lock);
	if (busy)
		return fail_captured();
	return cuda_errno(q->dev, "cuStreamSynchronize",
			  cuda_insist(cuda_call(q->dev, StreamSynchronize, stream)));
}

/*
 * Returns as poll() does, or -EBUSY. The lock is not held while the driver is
 * asked, so the event may be recorded again meanwhile: but only once its ticket
 * has finished, so the answer can be late and never early.
 */
static int ask(struct cuda_queue *q, uint64_t ticket, bool wait)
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
		ret = cuda_fault(&q->dev->base);
		if (!ret)
			ret = wait_for_stream(q);
		if (ret)
			return ret;
	}

	pthread_mutex_lock(&q->lock);
	advance(q, ticket);
	pthread_mutex_unlock(&q->lock);
	return 1;
}

int cuda_poll(struct queue *queue, uint64_t ticket)
{
	int ret = ask(to_queue(queue), ticket, false);

	return ret == -EBUSY ? 0 : ret;
}

int cuda_wait(struct queue *queue, uint64_t ticket)
{
	int ret = ask(to_queue(queue), ticket, true);

	return ret < 0 ? ret : 0;
}

int cuda_follow(struct queue *queue, struct queue *leader, uint64_t ticket)
{
	struct cuda_queue *q = to_queue(queue);
	CUevent event;
	int ret;

	if (has_finished(to_queue(leader), &ticket, &event))
		return 0;
	if (!event)
		return cuda_wait(leader, ticket);

	pthread_mutex_lock(&q->lock);
	ret = cuda_do(q->dev, StreamWaitEvent, q->stream, event, 0);
	pthread_mutex_unlock(&q->lock);
	return ret;
}
