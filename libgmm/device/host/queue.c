// SPDX-License-Identifier: MIT
/*
 * The host backend's queues, each of which is a thread, and its struct device.
 *
 * Large operations are split among workers, and casts use vector instructions.
 */
#include <stdio.h>

#include "core/error.h"
#include "core/limits.h"
#include "core/list.h"
#include "core/thread.h"
#include "device/device.h"
#include "device/host/cast.h"

struct host_queue {
	struct queue base;
	pthread_t thread;
	pthread_mutex_t lock; /* protects the rest; @finished may be read without it */
	pthread_cond_t wake, progress;
	struct list waiting;
	uint64_t submitted;
	_Atomic uint64_t finished;
	bool stopping;
};

struct host_work {
	struct list link;
	const struct batch *batch; /* or NULL, to wait for @other's @ticket */
	struct queue *other;
	uint64_t ticket;
};

static struct host_queue *to_host(struct queue *queue)
{
	return container_of(queue, struct host_queue, base);
}

static int host_wait(struct queue *queue, uint64_t ticket)
{
	struct host_queue *q = to_host(queue);

	pthread_mutex_lock(&q->lock);
	while (q->finished < ticket)
		pthread_cond_wait(&q->progress, &q->lock);
	pthread_mutex_unlock(&q->lock);
	return 0;
}

static void run_batch(struct workers *workers, const struct batch *batch)
{
	if (!batch_may_run(batch))
		return;
	for (size_t i = 0; i < batch->count; i++)
		host_execute(workers, &batch->commands[i]);
}

static void *queue_main(void *arg)
{
	struct host_queue *q = arg;

	pthread_mutex_lock(&q->lock);
	while (!q->stopping) {
		struct host_work *next = list_pop(&q->waiting, struct host_work, link);

		if (!next) {
			pthread_cond_wait(&q->wake, &q->lock);
			continue;
		}
		pthread_mutex_unlock(&q->lock);
		if (next->batch)
			run_batch(q->base.device->workers, next->batch);
		else
			host_wait(next->other, next->ticket);
		free(next);
		pthread_mutex_lock(&q->lock);

		q->finished++;
		pthread_cond_broadcast(&q->progress);
	}
	pthread_mutex_unlock(&q->lock);
	return NULL;
}

static int enqueue(struct queue *queue, struct host_work work, uint64_t *ticket)
{
	struct host_work *queued = malloc(sizeof(*queued));
	struct host_queue *q = to_host(queue);

	pthread_mutex_lock(&q->lock);
	if (queued) {
		*queued = work;
		list_add_tail(&queued->link, &q->waiting);
		q->submitted++;
		pthread_cond_signal(&q->wake);
	}
	*ticket = q->submitted;
	pthread_mutex_unlock(&q->lock);
	return queued ? 0 : no_memory();
}

static int host_submit(struct queue *queue, struct batch *batch, uint64_t *ticket)
{
	return enqueue(queue, (struct host_work){ .batch = batch }, ticket);
}

static int host_add_dependency(struct queue *queue, struct queue *other, uint64_t ticket)
{
	const struct host_work work = { .other = other, .ticket = ticket };

	return enqueue(queue, work, &ticket);
}

static uint64_t host_record(struct queue *queue)
{
	struct host_queue *q = to_host(queue);

	return with_lock(&q->lock, q->submitted);
}

static int host_poll(struct queue *queue, uint64_t ticket)
{
	return load_acquire(&to_host(queue)->finished) >= ticket;
}

static int host_queue_create(struct device *device, struct queue **out)
{
	struct host_queue *q = calloc(1, sizeof(*q));
	int ret;

	if (!q)
		return no_memory();
	q->base.device = device;
	pthread_mutex_init(&q->lock, NULL);
	pthread_cond_init(&q->wake, NULL);
	pthread_cond_init(&q->progress, NULL);
	list_init(&q->waiting);

	ret = thread_start(&q->thread, "gmm-stream", queue_main, q);
	if (ret) {
		free(q);
		return ret;
	}
	*out = &q->base;
	return 0;
}

static void host_queue_destroy(struct queue *queue)
{
	struct host_queue *q = to_host(queue);

	pthread_mutex_lock(&q->lock);
	q->stopping = true;
	pthread_cond_signal(&q->wake);
	pthread_mutex_unlock(&q->lock);
	pthread_join(q->thread, NULL);
	free(q);
}

static void host_close(struct device *device)
{
	free(device);
}

static const struct device_ops host_ops = {
	.close = host_close,
};

static const struct device_queue_ops host_queue_ops = {
	.create = host_queue_create,
	.destroy = host_queue_destroy,
	.submit = host_submit,
	.record = host_record,
	.add_dependency = host_add_dependency,
	.poll = host_poll,
	.wait = host_wait,
};

int host_open(struct workers *workers, struct device **out)
{
	struct device *device = malloc(sizeof(*device));

	if (!device)
		return no_memory();
	*device = (struct device){ .ops = &host_ops,
				   .queues = &host_queue_ops,
				   .workers = workers,
				   .memory = &host_memory_ops,
				   .granule = limits_huge_page_size(),
				   .name = "host",
				   .arch = "host",
				   .numa_node = -1 };
	snprintf(device->model, sizeof(device->model), "CPU, %s", host_best_isa()->name);
	*out = device;
	return 0;
}
