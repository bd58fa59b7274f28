// SPDX-License-Identifier: MIT
/*
 * Asynchronous saves. Each context has one queue and one thread, which runs them in the order of
 * the calls. A save without a snapshot goes through the queue too, while its caller waits.
 */
#include <libgen.h>
#include <semaphore.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "core/limits.h"
#include "save/async.h"
#include "alloc/alloc.h"
#include "pool/pool.h"
#include "stream/stream.h"
#include "tensor/tensor.h"

/* How much staging memory stays cached for loads and saves, besides a pinned snapshot. */
#define KEEP_PAGEABLE (16 * MIB)
#define KEEP_PINNED (160 * MIB)

/*
 * Each waiter has a semaphore. A broadcast on a condition variable can block on a waiter that never
 * resumes, such as one whose signal handler has called exit().
 */
struct save_waiter {
	struct list link;
	sem_t wake;
};

/* Returns the canonical form of a path that need not exist, or NULL if it is unknown. */
static char *canonical_path(const char *path)
{
	char *copy, *dir, *canonical;
	struct stat st;

	if (!stat(path, &st) && S_ISDIR(st.st_mode))
		return realpath(path, NULL);
	copy = strdup(path);
	dir = copy ? realpath(dirname(copy), NULL) : NULL;
	free(copy);
	copy = strdup(path);
	if (!dir || !copy || asprintf(&canonical, "%s/%s", dir, basename(copy)) < 0)
		canonical = NULL;
	free(copy);
	free(dir);
	return canonical;
}

static bool is_same_or_parent(const char *outer, const char *inner)
{
	size_t length = strlen(outer);

	return !strncmp(outer, inner, length) &&
	       (!inner[length] || inner + length == strrchr(inner, '/'));
}

static bool may_collide(const char *a, const char *b)
{
	return !a || !b || is_same_or_parent(a, b) || is_same_or_parent(b, a);
}

static void wait_until_done(struct save_queue *queue, uint64_t sequence)
{
	struct save_waiter waiter;
	int cancel_state;

	/* A cancelled thread would leave @waiter in the list. */
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	sem_init(&waiter.wake, 0, 0);
	pthread_mutex_lock(&queue->lock);
	list_add(&waiter.link, &queue->waiters);
	while (queue->done < sequence) {
		pthread_mutex_unlock(&queue->lock);
		sem_wait(&waiter.wake);
		pthread_mutex_lock(&queue->lock);
	}
	list_del(&waiter.link);
	pthread_mutex_unlock(&queue->lock);
	sem_destroy(&waiter.wake);
	pthread_setcancelstate(cancel_state, NULL);
}

static int report_unobserved(struct save_queue *queue)
{
	struct gmm_saving *async;
	int ret = 0;

	pthread_mutex_lock(&queue->lock);
	list_for_each_entry(async, &queue->failed, link) {
		if (async->awaited || !async_is_unreported(async))
			continue;
		async->reported = true;
		ret = error_restore(&async->error);
		error_prefix("an earlier asynchronous save failed: cannot save %s", async->path);
		break;
	}
	pthread_mutex_unlock(&queue->lock);
	return ret;
}

int save_wait_for_async(struct gmm *gmm, const char *path)
{
	struct save_queue *queue = load_acquire(&gmm->save_queue);
	struct gmm_saving *async;
	uint64_t last = 0;
	char *canonical;

	if (!queue)
		return 0;
	canonical = canonical_path(path);
	pthread_mutex_lock(&queue->lock);
	list_for_each_entry(async, &queue->pending, link) {
		if (may_collide(canonical, async->canonical))
			last = async->sequence;
	}
	pthread_mutex_unlock(&queue->lock);
	free(canonical);
	wait_until_done(queue, last);
	return report_unobserved(queue);
}

static bool reserve(struct gmm_saving *async, uint64_t bytes)
{
	uint64_t budget = async->save.opts.snapshot_bytes;
	struct save_queue *queue = async->queue;
	bool fits;

	if (!budget)
		budget = limits_memory() / 4;
	pthread_mutex_lock(&queue->lock);
	fits = queue->snapshot_bytes + bytes <= budget;
	async->reserved = fits ? bytes : 0;
	queue->snapshot_bytes += async->reserved;
	pthread_mutex_unlock(&queue->lock);
	return fits;
}

/*
 * Pinning takes far longer than the copy, so a pinned snapshot's memory is cached for the next one,
 * replacing any that was cached before. Other memory is returned to the system.
 */
static void free_snapshot(struct pool *pool, struct block *snapshot)
{
	const bool pinned = block_memory(snapshot) == MEMORY_PINNED;

	if (pinned)
		pool_trim_staging(pool, KEEP_PINNED);
	pool_free(pool, snapshot);
	if (!pinned)
		pool_trim_staging(pool, KEEP_PAGEABLE);
}

static void drop_snapshot(struct gmm_saving *async)
{
	struct save_queue *queue = async->queue;

	if (async->snapshot)
		free_snapshot(queue->gmm->pools[GMM_HOST], async->snapshot);
	async->snapshot = NULL;
	pthread_mutex_lock(&queue->lock);
	queue->snapshot_bytes -= async->reserved;
	async->reserved = 0;
	pthread_mutex_unlock(&queue->lock);
}

static void async_free(struct gmm_saving *async)
{
	drop_snapshot(async);
	save_release(&async->save);
	free(async->tensors);
	free(async->path);
	free(async->canonical);
	free(async);
}

static void *queue_main(void *arg)
{
	struct save_queue *queue = arg;

	pthread_mutex_lock(&queue->lock);
	while (!queue->stopping || !list_empty(&queue->pending)) {
		struct save_waiter *waiter;
		struct gmm_saving *async;

		if (list_empty(&queue->pending)) {
			pthread_cond_wait(&queue->changed, &queue->lock);
			continue;
		}
		async = list_first(&queue->pending, struct gmm_saving, link);
		pthread_mutex_unlock(&queue->lock);

		error_save(&async->error,
			   save_write(&async->save, async->path, save_path_kind(&async->save)));
		save_release(&async->save);
		/* The thread that called exit() may hold the pool's locks. */
		if (!async_is_exiting())
			drop_snapshot(async);

		pthread_mutex_lock(&queue->lock);
		list_add_tail(list_shift(&queue->pending),
			      async->error.err ? &queue->failed : &queue->succeeded);
		if (async_is_exiting())
			async_print_failures(queue);
		queue->done++;
		list_for_each_entry(waiter, &queue->waiters, link)
			sem_post(&waiter->wake);
	}
	pthread_mutex_unlock(&queue->lock);
	return NULL;
}

static void queue_destroy(struct context_child *child)
{
	struct save_queue *queue = container_of(child, struct save_queue, child);
	struct gmm_saving *async;

	pthread_mutex_lock(&queue->lock);
	queue->stopping = true;
	pthread_cond_broadcast(&queue->changed);
	pthread_mutex_unlock(&queue->lock);
	pthread_join(queue->thread, NULL);

	pthread_mutex_lock(&queue->lock);
	async_print_failures(queue);
	pthread_mutex_unlock(&queue->lock);
	async_exit_remove(queue);

	while ((async = list_pop(&queue->succeeded, struct gmm_saving, link)))
		async_free(async);
	while ((async = list_pop(&queue->failed, struct gmm_saving, link)))
		async_free(async);
	context_remove(queue->gmm, child);
	queue->gmm->save_queue = NULL;
	free(queue);
}

/* Caller holds gmm.lock. */
static int queue_create(struct gmm *gmm)
{
	struct save_queue *queue = calloc(1, sizeof(*queue));
	int ret;

	if (!queue)
		return no_memory();
	queue->gmm = gmm;
	queue->child.destroy = queue_destroy;
	pthread_mutex_init(&queue->callback_lock, NULL);
	pthread_mutex_init(&queue->lock, NULL);
	pthread_cond_init(&queue->changed, NULL);
	list_init(&queue->link);
	list_init(&queue->waiters);
	list_init(&queue->pending);
	list_init(&queue->succeeded);
	list_init(&queue->failed);
	ret = thread_start(&queue->thread, "gmm-saver", queue_main, queue);
	if (ret) {
		free(queue);
		return ret;
	}
	list_add(&queue->child.link, &gmm->children);
	store_release(&gmm->save_queue, queue);
	return 0;
}

static int async_create(const struct save *save, struct gmm_saving **out)
{
	struct gmm *gmm = save->gmm;
	int ret;

	ret = with_lock(&gmm->lock, gmm->save_queue ? 0 : queue_create(gmm));
	if (!ret)
		ret = async_exit_add(gmm->save_queue);
	if (ret)
		return ret;
	*out = calloc(1, sizeof(**out));
	if (!*out)
		return no_memory();
	(*out)->queue = gmm->save_queue;
	(*out)->save = *save;
	async_guard_progress(*out);
	return 0;
}

static int set_path(struct gmm_saving *async, const char *path)
{
	char *cwd = NULL;
	int length;

	if (*path && *path != '/' && !(cwd = getcwd(NULL, 0)))
		return fail_errno("find the current directory");
	length = asprintf(&async->path, "%s%s%s", cwd ? cwd : "", cwd ? "/" : "", path);
	free(cwd);
	if (length < 0) {
		async->path = NULL;
		return no_memory();
	}
	async->canonical = canonical_path(async->path);
	return 0;
}

static int gather(struct gmm_saving *async, const struct gmm_list *list)
{
	async->tensors = new_array(list->count, sizeof(*list->tensors));
	if (!async->tensors)
		return no_memory();
	for (size_t i = 0; i < list->count; i++)
		async->tensors[i] = list->tensors[i];
	return save_gather(&async->save,
			   &(struct gmm_list){ list->count, async->tensors, list->names });
}

/* Copies the data in the order of the files, and makes the copy the plan's input. */
static int fill_snapshot(struct save *save, const struct block *snapshot)
{
	struct save_sink sink = { -1, snapshot->addr, block_memory(snapshot) };

	for (size_t s = 0; s < save->plan.nr_shards; s++) {
		const struct shard_plan *shard = &save->plan.shards[s];
		int ret = save_write_extents(save->gmm, &sink, 0, shard->ranges, shard->nr_ranges);

		if (ret)
			return ret;
		for (size_t i = 0; i < shard->nr_ranges; i++) {
			struct save_entry *item = shard->entries[i];

			item->input =
				(struct tensor_input){ sink.memory + item->offset, item->bytes };
		}
		sink.memory += align_up(shard->data_size, CACHE_LINE);
	}
	return gather_check_intact(save->job);
}

static int take_snapshot(struct gmm_saving *async)
{
	struct save *save = &async->save;
	uint64_t size = save->plan.data_size + save->plan.nr_shards * CACHE_LINE;
	int ret = -ENOMEM;

	if (size <= POOL_MAX_SIZE && reserve(async, save->plan.data_size))
		ret = alloc_block(save->gmm, GMM_HOST, size, &async->snapshot);
	if (ret == -ENOMEM) {
		drop_snapshot(async);
		save->caveats |= GMM_SAVED_BLOCKING;
		return 0;
	}
	if (!ret)
		ret = fill_snapshot(save, async->snapshot);
	job_put(save->job);
	save->job = NULL;
	save->background = true;
	return ret;
}

static int prepare(struct gmm_saving *async, struct gmm_stream *stream, const char *path,
		   const struct gmm_list *tensors)
{
	struct gmm_event event;
	int ret = commit_check_path(path) ?: report_unobserved(async->queue);

	if (!ret)
		ret = set_path(async, path);
	if (!ret)
		ret = gmm_event_record(stream, &event);
	if (!ret)
		ret = gmm_event_sync(&event);
	if (!ret)
		ret = gather(async, tensors);
	return ret ? ret : take_snapshot(async);
}

static void enqueue(struct gmm_saving *async)
{
	const bool blocking = !async->snapshot;
	struct save_queue *queue = async->queue;

	pthread_mutex_lock(&queue->lock);
	async->sequence = ++queue->queued;
	list_add_tail(&async->link, &queue->pending);
	pthread_cond_broadcast(&queue->changed);
	pthread_mutex_unlock(&queue->lock);
	if (blocking)
		wait_until_done(queue, async->sequence);
	else if (async_is_exiting())
		async_exit_wait(queue, async->sequence);
}

int gmm_save_async(struct gmm_stream *stream, const char *path, const struct gmm_list *tensors,
		   const struct gmm_save_opts *opts, struct gmm_saving **out)
{
	struct gmm_saving *async;
	struct save save;
	int ret = stream_check(stream);

	if (!ret)
		ret = save_init(&save, stream->gmm, opts);
	if (!ret)
		ret = path && out ? tensor_list_check(tensors, true) : fail_null();
	if (!ret)
		ret = async_create(&save, &async);
	if (ret)
		return ret;
	ret = prepare(async, stream, path, tensors);
	if (ret) {
		async_free(async);
		return save_report(&save, path, ret);
	}
	enqueue(async);
	*out = async;
	return 0;
}

static int async_check(const struct gmm_saving *async)
{
	return async ? context_check(async->queue->gmm) : fail(-EINVAL, "the handle is NULL");
}

int gmm_saving_poll(struct gmm_saving *async)
{
	int ret = async_check(async);

	if (ret)
		return ret;
	return async->queue->done >= async->sequence ? 0 : -EAGAIN;
}

int gmm_saving_wait(struct gmm_saving *async)
{
	int ret = async_check(async);

	if (ret)
		return ret;
	pthread_mutex_lock(&async->queue->lock);
	async->awaited = true;
	pthread_mutex_unlock(&async->queue->lock);
	wait_until_done(async->queue, async->sequence);
	pthread_mutex_lock(&async->queue->lock);
	list_del(&async->link);
	pthread_mutex_unlock(&async->queue->lock);

	ret = save_report(&async->save, async->path, error_restore(&async->error));
	async_free(async);
	return ret;
}
