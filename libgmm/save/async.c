// SPDX-License-Identifier: MIT
/*
 * Asynchronous saves. A context's *saver* is one thread that takes them in the
 * order of the calls. One without a snapshot takes its turn there too, while
 * its caller waits.
 */
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "core/limits.h"
#include "save/save.h"
#include "alloc/alloc.h"
#include "pool/staging.h"
#include "stream/stream.h"
#include "tensor/tensor.h"

/* What stays free for the buffers of loads and saves, beside a pinned snapshot. */
#define KEEP_PAGEABLE (16 * MIB)
#define KEEP_PINNED (160 * MIB)

struct saver {
	struct dependant dependant;
	struct gmm *gmm;
	pthread_t thread;

	pthread_mutex_t lock; /* guards the rest, and a saving's @link, @turn and @observed */
	pthread_cond_t changed;
	struct list queue; /* its first may be running */
	struct list succeeded, failed; /* those that nobody has waited for */
	uint64_t turns, done; /* how many have been queued, and have finished */
	uint64_t snapshot_bytes;
	bool stopping;
};

struct gmm_saving {
	struct list link;
	struct saver *saver;
	uint64_t turn; /* from 1 */
	struct save save;
	struct gmm_tensor *tensors; /* a copy, for the plan's shapes */
	char *path; /* absolute, since the process may change its folder meanwhile */
	char *place;
	struct block *snapshot;
	uint64_t reserved; /* its part of the saver's @snapshot_bytes */
	struct kept_error error;
	bool observed; /* somebody is waiting for it, or a later save has reported its error */
};

/* One spelling for all the paths to a file or folder that need not exist; NULL if unknown. */
static char *place_of(const char *path)
{
	char *copy, *folder, *place;
	struct stat st;

	if (!stat(path, &st) && S_ISDIR(st.st_mode))
		return realpath(path, NULL);
	copy = strdup(path);
	folder = copy ? realpath(dirname(copy), NULL) : NULL;
	free(copy);
	copy = strdup(path);
	if (!folder || !copy || asprintf(&place, "%s/%s", folder, basename(copy)) < 0)
		place = NULL;
	free(copy);
	free(folder);
	return place;
}

static bool is_or_holds(const char *outer, const char *inner)
{
	size_t length = strlen(outer);

	return !strncmp(outer, inner, length) &&
	       (!inner[length] || inner + length == strrchr(inner, '/'));
}

static bool may_collide(const char *a, const char *b)
{
	return !a || !b || is_or_holds(a, b) || is_or_holds(b, a);
}

static void await_turn(struct saver *saver, uint64_t turn)
{
	pthread_mutex_lock(&saver->lock);
	while (saver->done < turn)
		pthread_cond_wait(&saver->changed, &saver->lock);
	pthread_mutex_unlock(&saver->lock);
}

static int report_unobserved(struct saver *saver)
{
	struct gmm_saving *saving;
	int ret = 0;

	pthread_mutex_lock(&saver->lock);
	list_for_each_entry(saving, &saver->failed, link) {
		/* Whoever has cancelled a save knows about it. */
		if (saving->observed || saving->error.err == -ECANCELED)
			continue;
		saving->observed = true;
		ret = error_recall(&saving->error);
		error_prefix("an earlier asynchronous save failed: cannot save %s", saving->path);
		break;
	}
	pthread_mutex_unlock(&saver->lock);
	return ret;
}

int await_saves(struct gmm *gmm, const char *path)
{
	struct saver *saver = load_acquire(&gmm->saver);
	struct gmm_saving *saving;
	uint64_t last = 0;
	char *place;

	if (!saver)
		return 0;
	place = place_of(path);
	pthread_mutex_lock(&saver->lock);
	list_for_each_entry(saving, &saver->queue, link) {
		if (may_collide(place, saving->place))
			last = saving->turn;
	}
	pthread_mutex_unlock(&saver->lock);
	free(place);
	await_turn(saver, last);
	return report_unobserved(saver);
}

static bool reserve(struct gmm_saving *saving, uint64_t bytes)
{
	uint64_t budget = saving->save.opts.snapshot_bytes;
	struct saver *saver = saving->saver;
	bool fits;

	if (!budget)
		budget = limit_memory() / 4;
	pthread_mutex_lock(&saver->lock);
	fits = saver->snapshot_bytes + bytes <= budget;
	saving->reserved = fits ? bytes : 0;
	saver->snapshot_bytes += saving->reserved;
	pthread_mutex_unlock(&saver->lock);
	return fits;
}

/*
 * Pinning takes far longer than the copy, so a pinned snapshot's memory is kept for the next one, in
 * place of any that was kept before. Other memory goes back to the system.
 */
static void free_snapshot(struct pool *pool, struct block *snapshot)
{
	const bool pinned = block_memory(snapshot) == MEMORY_PINNED;

	if (pinned)
		staging_trim(pool, KEEP_PINNED);
	pool_free(pool, snapshot);
	if (!pinned)
		staging_trim(pool, KEEP_PAGEABLE);
}

static void drop_snapshot(struct gmm_saving *saving)
{
	struct saver *saver = saving->saver;

	if (saving->snapshot)
		free_snapshot(saver->gmm->pools[GMM_HOST], saving->snapshot);
	saving->snapshot = NULL;
	pthread_mutex_lock(&saver->lock);
	saver->snapshot_bytes -= saving->reserved;
	saving->reserved = 0;
	pthread_mutex_unlock(&saver->lock);
}

static void saving_free(struct gmm_saving *saving)
{
	drop_snapshot(saving);
	save_release(&saving->save);
	free(saving->tensors);
	free(saving->path);
	free(saving->place);
	free(saving);
}

static void *saver_main(void *arg)
{
	struct saver *saver = arg;

	pthread_mutex_lock(&saver->lock);
	while (!saver->stopping || !list_empty(&saver->queue)) {
		struct gmm_saving *saving;

		if (list_empty(&saver->queue)) {
			pthread_cond_wait(&saver->changed, &saver->lock);
			continue;
		}
		saving = list_first(&saver->queue, struct gmm_saving, link);
		pthread_mutex_unlock(&saver->lock);

		error_keep(&saving->error,
			   save_write(&saving->save, saving->path, save_target(&saving->save)));
		save_release(&saving->save);
		drop_snapshot(saving);

		pthread_mutex_lock(&saver->lock);
		list_add_tail(list_shift(&saver->queue),
			      saving->error.err ? &saver->failed : &saver->succeeded);
		saver->done++;
		pthread_cond_broadcast(&saver->changed);
	}
	pthread_mutex_unlock(&saver->lock);
	return NULL;
}

static void saver_destroy(struct dependant *dependant)
{
	struct saver *saver = container_of(dependant, struct saver, dependant);
	struct gmm_saving *saving;

	pthread_mutex_lock(&saver->lock);
	saver->stopping = true;
	pthread_cond_broadcast(&saver->changed);
	pthread_mutex_unlock(&saver->lock);
	pthread_join(saver->thread, NULL);

	while ((saving = list_pop(&saver->succeeded, struct gmm_saving, link)))
		saving_free(saving);
	while ((saving = list_pop(&saver->failed, struct gmm_saving, link)))
		saving_free(saving);
	context_remove(saver->gmm, dependant);
	saver->gmm->saver = NULL;
	free(saver);
}

/* Under gmm.lock. */
static int saver_create(struct gmm *gmm)
{
	struct saver *saver = calloc(1, sizeof(*saver));
	int ret;

	if (!saver)
		return no_memory();
	saver->gmm = gmm;
	saver->dependant.destroy = saver_destroy;
	pthread_mutex_init(&saver->lock, NULL);
	pthread_cond_init(&saver->changed, NULL);
	list_init(&saver->queue);
	list_init(&saver->succeeded);
	list_init(&saver->failed);
	ret = thread_start(&saver->thread, "gmm-saver", saver_main, saver);
	if (ret) {
		free(saver);
		return ret;
	}
	list_add(&saver->dependant.link, &gmm->dependants);
	store_release(&gmm->saver, saver);
	return 0;
}

static int saving_create(const struct save *save, struct gmm_saving **out)
{
	struct gmm *gmm = save->gmm;
	int ret;

	pthread_mutex_lock(&gmm->lock);
	ret = gmm->saver ? 0 : saver_create(gmm);
	pthread_mutex_unlock(&gmm->lock);
	if (ret)
		return ret;
	*out = calloc(1, sizeof(**out));
	if (!*out)
		return no_memory();
	(*out)->saver = gmm->saver;
	(*out)->save = *save;
	return 0;
}

static int set_path(struct gmm_saving *saving, const char *path)
{
	char *cwd = NULL;
	int length;

	if (*path && *path != '/' && !(cwd = getcwd(NULL, 0)))
		return fail_errno("find the current folder");
	length = asprintf(&saving->path, "%s%s%s", cwd ? cwd : "", cwd ? "/" : "", path);
	free(cwd);
	if (length < 0) {
		saving->path = NULL;
		return no_memory();
	}
	saving->place = place_of(saving->path);
	return 0;
}

static int gather(struct gmm_saving *saving, const struct gmm_list *list)
{
	saving->tensors = new_array(list->count, sizeof(*list->tensors));
	if (!saving->tensors)
		return no_memory();
	for (size_t i = 0; i < list->count; i++)
		saving->tensors[i] = list->tensors[i];
	return save_gather(&saving->save,
			   &(struct gmm_list){ list->count, saving->tensors, list->names });
}

/* Copies the data as it will lie in the files, and makes the copy the plan's input. */
static int fill_snapshot(struct save *save, const struct block *snapshot)
{
	struct sink sink = { -1, snapshot->addr, block_memory(snapshot) };

	for (size_t s = 0; s < save->plan.nr_shards; s++) {
		const struct shard_plan *shard = &save->plan.shards[s];
		int ret = emit(save->gmm, &sink, 0, shard->runs, shard->nr_runs);

		if (ret)
			return ret;
		for (size_t i = 0; i < shard->nr_runs; i++) {
			struct item *item = shard->items[i];

			item->input = (struct input){ sink.memory + item->offset, item->bytes };
		}
		sink.memory += align_up(shard->data_size, CACHE_LINE);
	}
	return inputs_intact(save->job);
}

static int take_snapshot(struct gmm_saving *saving)
{
	struct save *save = &saving->save;
	uint64_t size = save->plan.data_size + save->plan.nr_shards * CACHE_LINE;
	int ret = -ENOMEM;

	if (size <= POOL_MAX_SIZE && reserve(saving, save->plan.data_size))
		ret = block_alloc(save->gmm, GMM_HOST, size, &saving->snapshot);
	if (ret == -ENOMEM) {
		drop_snapshot(saving);
		save->caveats |= GMM_SAVED_BLOCKING;
		return 0;
	}
	if (!ret)
		ret = fill_snapshot(save, saving->snapshot);
	job_put(save->job);
	save->job = NULL;
	save->background = true;
	return ret;
}

static int prepare(struct gmm_saving *saving, struct gmm_stream *stream, const char *path,
		   const struct gmm_list *tensors)
{
	struct gmm_event event;
	int ret = report_unobserved(saving->saver) ?: set_path(saving, path);

	if (!ret)
		ret = gmm_event_record(stream, &event);
	if (!ret)
		ret = gmm_event_sync(&event);
	if (!ret)
		ret = gather(saving, tensors);
	return ret ? ret : take_snapshot(saving);
}

static void enqueue(struct gmm_saving *saving)
{
	const bool blocking = !saving->snapshot;
	struct saver *saver = saving->saver;

	pthread_mutex_lock(&saver->lock);
	saving->turn = ++saver->turns;
	list_add_tail(&saving->link, &saver->queue);
	pthread_cond_broadcast(&saver->changed);
	pthread_mutex_unlock(&saver->lock);
	if (blocking)
		await_turn(saver, saving->turn);
}

int gmm_save_async(struct gmm_stream *stream, const char *path, const struct gmm_list *tensors,
		   const struct gmm_save_opts *opts, struct gmm_saving **out)
{
	struct gmm_saving *saving;
	struct save save;
	int ret = stream_check(stream);

	if (!ret)
		ret = save_init(&save, stream->gmm, opts);
	if (!ret)
		ret = path && out ? list_check(tensors, true) : fail_null();
	if (!ret)
		ret = saving_create(&save, &saving);
	if (ret)
		return ret;
	ret = prepare(saving, stream, path, tensors);
	if (ret) {
		saving_free(saving);
		return save_report(&save, path, ret);
	}
	enqueue(saving);
	*out = saving;
	return 0;
}

static int saving_check(const struct gmm_saving *saving)
{
	return saving ? context_check(saving->saver->gmm) : fail(-EINVAL, "the handle is NULL");
}

int gmm_saving_poll(struct gmm_saving *saving)
{
	int ret = saving_check(saving);

	if (ret)
		return ret;
	pthread_mutex_lock(&saving->saver->lock);
	ret = saving->saver->done >= saving->turn ? 0 : -EAGAIN;
	pthread_mutex_unlock(&saving->saver->lock);
	return ret;
}

int gmm_saving_wait(struct gmm_saving *saving)
{
	int ret = saving_check(saving);

	if (ret)
		return ret;
	pthread_mutex_lock(&saving->saver->lock);
	saving->observed = true;
	pthread_mutex_unlock(&saving->saver->lock);
	await_turn(saving->saver, saving->turn);
	pthread_mutex_lock(&saving->saver->lock);
	list_del(&saving->link);
	pthread_mutex_unlock(&saving->saver->lock);

	ret = save_report(&saving->save, saving->path, error_recall(&saving->error));
	saving_free(saving);
	return ret;
}
