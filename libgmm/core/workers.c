// SPDX-License-Identifier: MIT
#include "core/error.h"
#include "core/list.h"
#include "core/thread.h"
#include "core/workers.h"

struct workers {
	pthread_mutex_t lock; /* protects this struct and every loop */
	pthread_cond_t wake, finished;
	struct list loops; /* those that have indices left to start */
	bool stopping;
	unsigned int limit, started;
	pthread_t threads[];
};

/* One call of workers_run(), on its stack. The call returns only once @running is 0. */
struct parallel_loop {
	struct list link;
	int (*fn)(void *arg, size_t index);
	void *arg;
	size_t next, count;
	unsigned int running;
	struct saved_error error;
};

/* Runs the loop's next index. Caller holds workers->lock, which is dropped meanwhile. */
static void run_one(struct workers *workers, struct parallel_loop *loop)
{
	size_t index = loop->next++;
	int ret;

	if (loop->next == loop->count)
		list_del(&loop->link);
	loop->running++;

	pthread_mutex_unlock(&workers->lock);
	ret = loop->fn(loop->arg, index);
	pthread_mutex_lock(&workers->lock);

	if (ret) {
		error_save(&loop->error, ret);
		list_del(&loop->link);
	}
	if (!--loop->running)
		pthread_cond_broadcast(&workers->finished);
}

static void *worker_main(void *arg)
{
	struct workers *workers = arg;

	pthread_mutex_lock(&workers->lock);
	while (!workers->stopping) {
		if (list_empty(&workers->loops))
			pthread_cond_wait(&workers->wake, &workers->lock);
		else
			run_one(workers, list_first(&workers->loops, struct parallel_loop, link));
	}
	pthread_mutex_unlock(&workers->lock);
	return NULL;
}

int workers_run(struct workers *workers, size_t count, int (*fn)(void *arg, size_t index),
		void *arg)
{
	struct parallel_loop loop;

	if (count < 2)
		return count ? fn(arg, 0) : 0;
	loop = (struct parallel_loop){ .fn = fn, .arg = arg, .count = count };

	pthread_mutex_lock(&workers->lock);
	/* A thread that cannot be started only costs time. */
	while (workers->started + 1 < min_u64(workers->limit, count) &&
	       !thread_start(&workers->threads[workers->started], "gmm-worker", worker_main,
			     workers))
		workers->started++;

	list_add_tail(&loop.link, &workers->loops);
	/* A short loop leaves the other threads asleep. */
	if (count >= workers->limit)
		pthread_cond_broadcast(&workers->wake);
	for (size_t i = 1; count < workers->limit && i < count; i++)
		pthread_cond_signal(&workers->wake);
	while (!list_empty(&loop.link))
		run_one(workers, &loop);
	while (loop.running)
		pthread_cond_wait(&workers->finished, &workers->lock);
	pthread_mutex_unlock(&workers->lock);
	return error_restore(&loop.error);
}

unsigned int workers_count(const struct workers *workers)
{
	return workers->limit;
}

int workers_create(unsigned int threads, struct workers **out)
{
	struct workers *workers = calloc(1, sizeof(*workers) + threads * sizeof(pthread_t));

	if (!workers)
		return no_memory();
	pthread_mutex_init(&workers->lock, NULL);
	pthread_cond_init(&workers->wake, NULL);
	pthread_cond_init(&workers->finished, NULL);
	list_init(&workers->loops);
	workers->limit = threads;
	*out = workers;
	return 0;
}

void workers_destroy(struct workers *workers)
{
	if (!workers)
		return;
	pthread_mutex_lock(&workers->lock);
	workers->stopping = true;
	pthread_cond_broadcast(&workers->wake);
	pthread_mutex_unlock(&workers->lock);

	for (unsigned int i = 0; i < workers->started; i++)
		pthread_join(workers->threads[i], NULL);
	free(workers);
}
