// SPDX-License-Identifier: MIT
#include <stdio.h>

#include "core/error.h"
#include "core/list.h"
#include "core/thread.h"
#include "device/host/host.h"
#include "device/host/unit.h"

struct host_queue {
	struct queue base;
	pthread_t thread;
	pthread_mutex_t lock; /* guards the rest; @finished may be read without it */
	pthread_cond_t wake, progress;
	struct list waiting;
	uint64_t submitted;
	_Atomic uint64_t finished;
	bool stopping;
};

struct submission {
	struct list link;
	const struct batch *batch; /* or else it waits for these: */
	struct queue *leader;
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
	if (!batch_admitted(batch))
		return;
	for (size_t i = 0; i < batch->count; i++)
		host_execute(workers, &batch->commands[i]);
}

static void *queue_main(void *arg)
{
	struct host_queue *q = arg;

	pthread_mutex_lock(&q->lock);
	while (!q->stopping) {
		struct submission *next = list_pop(&q->waiting, struct submission, link);

		if (!next) {
			pthread_cond_wait(&q->wake, &q->lock);
			continue;
		}
		pthread_mutex_unlock(&q->lock);
		if (next->batch)
			run_batch(q->base.device->workers, next->batch);
		else
			host_wait(next->leader, next->ticket);
		free(next);
		pthread_mutex_lock(&q->lock);

		q->finished++;
		pthread_cond_broadcast(&q->progress);
	}
	pthread_mutex_unlock(&q->lock);
	return NULL;
}

static int enqueue(struct queue *queue, struct submission work, uint64_t *ticket)
{
	struct submission *submission = malloc(sizeof(*submission));
	struct host_queue *q = to_host(queue);

	pthread_mutex_lock(&q->lock);
	if (submission) {
		*submission = work;
		list_add_tail(&submission->link, &q->waiting);
		q->submitted++;
		pthread_cond_signal(&q->wake);
	}
	*ticket = q->submitted;
	pthread_mutex_unlock(&q->lock);
	return submission ? 0 : no_memory();
}

static int host_submit(struct queue *queue, struct batch *batch, uint64_t *ticket)
{
	return enqueue(queue, (struct submission){ .batch = batch }, ticket);
}

static int host_follow(struct queue *queue, struct queue *leader, uint64_t ticket)
{
	uint64_t own;

	return enqueue(queue, (struct submission){ .leader = leader, .ticket = ticket }, &own);
}

static uint64_t host_mark(struct queue *queue)
{
	struct host_queue *q = to_host(queue);
	uint64_t ticket;

	pthread_mutex_lock(&q->lock);
	ticket = q->submitted;
	pthread_mutex_unlock(&q->lock);
	return ticket;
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
	.mark = host_mark,
	.follow = host_follow,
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
				   .name = "host",
				   .arch = "host",
				   .numa_node = -1 };
	snprintf(device->model, sizeof(device->model), "CPU, %s", best_unit()->name);
	*out = device;
	return 0;
}
