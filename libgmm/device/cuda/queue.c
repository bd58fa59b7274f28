// SPDX-License-Identifier: MIT
/*
 * A queue is a CUstream. A submission records no event: a *mark* is put at the
 * stream's tail only when somebody asks about a ticket that none covers yet.
 */
#include <pthread.h>

#include "core/list.h"
#include "device/cuda/program.h"
#include "device/cuda/queue.h"

struct mark {
	struct list link;
	CUevent event;
	uint64_t ticket;
};

struct cuda_queue {
	struct queue base;
	struct cuda_device *dev;
	CUstream stream;
	pthread_mutex_t lock; /* guards the rest, and keeps a batch's steps together */
	uint64_t submitted, finished;
	struct list marks; /* recorded, by rising ticket */
	struct list spare_marks;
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

	ret = cuda_do(q->dev, StreamCreate, &q->stream, CU_STREAM_NON_BLOCKING);
	if (ret) {
		free(q);
		return ret;
	}
	*out = &q->base;
	return 0;
}

static void destroy_marks(struct cuda_queue *q, struct list *marks)
{
	struct mark *mark;

	while ((mark = list_pop(marks, struct mark, link))) {
		cuda_call(q->dev, EventDestroy, mark->event);
		free(mark);
	}
}

void cuda_queue_destroy(struct queue *queue)
{
	struct cuda_queue *q = to_queue(queue);

	destroy_marks(q, &q->marks);
	destroy_marks(q, &q->spare_marks);
	cuda_call(q->dev, StreamDestroy, q->stream);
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
	ret = program_instantiate(*out);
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

int cuda_submit(struct queue *queue, struct batch *batch, uint64_t *ticket)
{
	struct cuda_queue *q = to_queue(queue);
	int ret;

	pthread_mutex_lock(&q->lock);
	ret = program_launch(batch->prepared, q->stream);
	*ticket = ++q->submitted;
	pthread_mutex_unlock(&q->lock);
	return ret;
}

static struct mark *record_mark(struct cuda_queue *q)
{
	struct mark *mark = list_pop(&q->spare_marks, struct mark, link);

	if (!mark) {
		mark = malloc(sizeof(*mark));
		if (!mark ||
		    cuda_call(q->dev, EventCreate, &mark->event, CU_EVENT_DISABLE_TIMING)) {
			free(mark);
			return NULL;
		}
	}
	if (cuda_call(q->dev, EventRecord, mark->event, q->stream)) {
		list_add(&mark->link, &q->spare_marks);
		return NULL;
	}
	mark->ticket = q->submitted;
	list_add_tail(&mark->link, &q->marks);
	return mark;
}

static struct mark *mark_for(struct cuda_queue *q, uint64_t ticket)
{
	struct mark *mark;

	list_for_each_entry(mark, &q->marks, link)
		if (mark->ticket >= ticket)
			return mark;
	return record_mark(q);
}

static void advance(struct cuda_queue *q, uint64_t ticket)
{
	q->finished = max_u64(q->finished, ticket);
	while (!list_empty(&q->marks) &&
	       list_first(&q->marks, struct mark, link)->ticket <= q->finished)
		list_add(list_shift(&q->marks), &q->spare_marks);
}

/*
 * Returns as poll() does. The lock is not held while the driver is asked, so
 * the event may be recorded again meanwhile: but only once its ticket has
 * finished, so the answer can be late and never early.
 */
static int ask(struct cuda_queue *q, uint64_t ticket, bool wait)
{
	CUresult result = CUDA_ERROR_UNKNOWN;
	CUevent event = NULL;
	struct mark *mark;

	pthread_mutex_lock(&q->lock);
	if (q->finished >= ticket) {
		pthread_mutex_unlock(&q->lock);
		return 1;
	}
	mark = mark_for(q, ticket);
	if (mark) {
		event = mark->event;
		ticket = mark->ticket;
	}
	pthread_mutex_unlock(&q->lock);

	if (event)
		result = wait ? cuda_call(q->dev, EventSynchronize, event) :
				cuda_call(q->dev, EventQuery, event);
	if (result == CUDA_ERROR_NOT_READY)
		return 0;

	/* Trouble with an event does not mean that the work has stopped. The stream knows. */
	if (result)
		result = cuda_call(q->dev, StreamSynchronize, q->stream);
	if (result)
		return cuda_errno(q->dev, "queued work", result);

	pthread_mutex_lock(&q->lock);
	advance(q, ticket);
	pthread_mutex_unlock(&q->lock);
	return 1;
}

int cuda_poll(struct queue *queue, uint64_t ticket)
{
	return ask(to_queue(queue), ticket, false);
}

int cuda_wait(struct queue *queue, uint64_t ticket)
{
	int ret = ask(to_queue(queue), ticket, true);

	return ret < 0 ? ret : 0;
}
