// SPDX-License-Identifier: MIT
/*
 * Streaming loads. A thread loads one batch after another, while they fit in the budget.
 *
 * Reading warm data is only work for the CPU. With no core to spare, such a thread would stall the
 * caller's parallel copies and push their source out of the cache. Then there is none, and each
 * batch is loaded on demand.
 */
#include <time.h>

#include "core/opts.h"
#include "load/load.h"
#include "load/map.h"

#define DEFAULT_BUDGET (256 * MIB)
/* Batches double from this size, so that the first tensors are ready soon. */
#define FIRST_BATCH (4 * MIB)
/* A smaller one would leave the disk idle. */
#define FIRST_COLD_BATCH (32 * MIB)
/* Cold data and copies to a GPU gain from larger batches. Warm data only takes more memory. */
#define WARM_BATCH (32 * MIB)
/* On demand, a batch should still be in the CPU's cache when the caller reads it. */
#define CACHED_BATCH (4 * MIB)
#define BATCH_TENSORS 2048
#define MIN_THREADS_TO_SPARE 4
#define PROBES 16

struct loader_batch {
	size_t first, count; /* of the parts */
	uint64_t bytes;
	struct gmm_list *list;
};

struct gmm_loader {
	struct list link; /* in gmm.loaders */
	struct gmm *gmm;
	const struct gmm_checkpoint *checkpoint;
	struct gmm_load_opts opts; /* its parts and dtypes are the following */
	struct gmm_part *parts;
	uint32_t *dtypes;
	uint64_t budget;
	VEC(struct loader_batch) batches;
	bool cold, on_demand;
	pthread_t thread; /* unless @on_demand */
	atomic_bool stop;

	pthread_mutex_t lock; /* guards the rest */
	pthread_cond_t changed;
	size_t taken, loaded, wanted; /* counts of batches */
	uint64_t bytes_ahead; /* of the batches that are loaded and not taken */
	struct saved_error error; /* of the batch after the loaded ones */
};

static int by_data(const void *left, const void *right)
{
	const struct entry *a = *(const struct entry *const *)left;
	const struct entry *b = *(const struct entry *const *)right;

	return compare((a->view ? a->view->base : a)->index, (b->view ? b->view->base : b)->index) ?:
		       compare(a->index, b->index);
}

static int list_all_parts(struct gmm_loader *loader)
{
	const size_t count = loader->opts.nr_parts;
	const struct entry **entries = new_array(count, sizeof(struct entry *));

	if (!entries)
		return no_memory();
	for (size_t i = 0; i < count; i++)
		entries[i] = loader->checkpoint->entries.at[i];
	qsort(entries, count, sizeof(struct entry *), by_data);
	for (size_t i = 0; i < count; i++)
		loader->parts[i].name = entries[i]->name;
	free(entries);
	return 0;
}

static int copy_parts(struct gmm_loader *loader)
{
	const struct gmm_load_opts theirs = loader->opts;
	const size_t count = load_request_count(loader->checkpoint, &theirs);

	loader->opts.nr_parts = count;
	loader->opts.parts = loader->parts = new_array(count, sizeof(*loader->parts));
	loader->opts.dtypes = loader->dtypes = new_array(count, sizeof(*loader->dtypes));
	if (!loader->parts || !loader->dtypes)
		return no_memory();
	if (!theirs.parts)
		return list_all_parts(loader);
	for (size_t i = 0; i < count; i++) {
		loader->parts[i] = theirs.parts[i];
		loader->dtypes[i] = theirs.dtypes ? theirs.dtypes[i] : 0;
	}
	return 0;
}

static bool is_warm(const struct entry *entry)
{
	struct source *source = entry->shard->source;

	return !entry->size ||
	       source->ops->probe(source, entry->offset, entry->size) == RESIDENCY_WARM;
}

static bool is_cold(const struct gmm_loader *loader)
{
	const size_t count = loader->opts.nr_parts;
	struct load_request request;

	for (size_t i = 0; i < count; i += div_up(count, PROBES))
		if (load_request_init(loader->checkpoint, &loader->opts, i, NULL, &request) ||
		    !is_warm(request.source))
			return true;
	return false;
}

static bool is_only_mapped(const struct gmm_loader *loader, const struct load_request *request)
{
	const uint32_t flags = loader->opts.flags;
	struct gmm_tensor tensor;
	uint64_t start, end;

	return (flags & GMM_LOAD_MAP) && (!request->source->sums || (flags & GMM_LOAD_NO_VERIFY)) &&
	       map_layout(request, &tensor, &start, &end);
}

/* Returns the size of a batch that starts with @request. Two fit in the budget. */
static uint64_t batch_limit(const struct gmm_loader *loader, const struct load_request *request)
{
	uint64_t limit = (loader->cold ? FIRST_COLD_BATCH : FIRST_BATCH)
			 << min_u64(loader->batches.count, 20);

	if (loader->on_demand)
		limit = is_only_mapped(loader, request) ? WARM_BATCH : CACHED_BATCH;
	else if (limit > WARM_BATCH && loader->opts.place == GMM_HOST && !loader->cold)
		limit = WARM_BATCH;
	return min_u64(limit, loader->budget / 2);
}

static bool has_same_data(const struct load_request *a, const struct load_request *b)
{
	return a->source == b->source && same_slice(&a->slice, &b->slice) && a->dtype == b->dtype;
}

/* Also checks each part, and replaces the caller's name with the checkpoint's. */
static int plan_batches(struct gmm_loader *loader)
{
	struct load_request request, previous = {};
	struct loader_batch *batch = NULL;
	uint64_t limit = 0;

	loader->cold = is_cold(loader);
	loader->on_demand = !loader->cold && !loader->gmm->device->is_gpu &&
			    workers_count(loader->gmm->workers) < MIN_THREADS_TO_SPARE;
	for (size_t i = 0; i < loader->opts.nr_parts; i++, previous = request) {
		int ret = load_request_init(loader->checkpoint, &loader->opts, i, NULL, &request);
		uint64_t bytes;

		if (ret)
			return fail_in(ret, "%s", loader->checkpoint->path);
		loader->parts[i].name = request.entry->name;
		if (batch && has_same_data(&request, &previous)) {
			batch->count++;
			continue;
		}
		bytes = load_request_bytes(&request);
		if (!batch || batch->bytes + bytes > limit || batch->count >= BATCH_TENSORS) {
			limit = batch_limit(loader, &request);
			if (vec_push(&loader->batches, (struct loader_batch){ i }))
				return -ENOMEM;
			batch = &loader->batches.at[loader->batches.count - 1];
		}
		batch->count++;
		batch->bytes += bytes;
	}
	return 0;
}

static int is_stopped(void *loader, uint64_t done, uint64_t total)
{
	return ((struct gmm_loader *)loader)->stop;
}

static int load_batch(struct gmm_loader *loader, struct loader_batch *batch)
{
	struct gmm_load_opts opts = loader->opts;

	opts.parts += batch->first;
	opts.dtypes += batch->first;
	opts.nr_parts = batch->count;
	opts.progress = is_stopped;
	opts.progress_arg = loader;
	return load_tensors(loader->gmm, loader->checkpoint, &opts, !loader->on_demand,
			    &batch->list);
}

/* Caller holds the lock, which is dropped meanwhile. */
static void load_next_batch(struct gmm_loader *loader)
{
	struct loader_batch *batch = &loader->batches.at[loader->loaded];
	int ret;

	pthread_mutex_unlock(&loader->lock);
	ret = load_batch(loader, batch);
	pthread_mutex_lock(&loader->lock);
	error_save(&loader->error, ret);
	loader->loaded += !ret;
	loader->bytes_ahead += batch->bytes;
	pthread_cond_broadcast(&loader->changed);
}

static void *run(void *arg)
{
	struct gmm_loader *loader = arg;

	pthread_mutex_lock(&loader->lock);
	while (!loader->stop && !loader->error.err && loader->loaded < loader->batches.count) {
		uint64_t bytes = loader->bytes_ahead + loader->batches.at[loader->loaded].bytes;

		if (bytes > loader->budget && loader->wanted <= loader->loaded)
			pthread_cond_wait(&loader->changed, &loader->lock);
		else
			load_next_batch(loader);
	}
	pthread_mutex_unlock(&loader->lock);
	return NULL;
}

static void free_loader(struct gmm_loader *loader)
{
	for (size_t i = loader->taken; i < loader->loaded; i++)
		gmm_list_release(loader->batches.at[i].list);
	free(loader->batches.at);
	free(loader->parts);
	free(loader->dtypes);
	free(loader);
}

int gmm_loader_open(struct gmm *gmm, const struct gmm_checkpoint *checkpoint,
		    const struct gmm_load_opts *load, const struct gmm_loader_opts *theirs,
		    struct gmm_loader **out)
{
	struct gmm_loader_opts opts = {};
	struct gmm_loader *loader;
	int ret = out ? opts_read(&opts, theirs) : fail_null();

	if (ret)
		return ret;
	loader = malloc(sizeof(*loader));
	if (!loader)
		return no_memory();
	*loader = (struct gmm_loader){
		.gmm = gmm,
		.checkpoint = checkpoint,
		.budget = opts.budget ?: DEFAULT_BUDGET,
		.lock = PTHREAD_MUTEX_INITIALIZER,
		.changed = PTHREAD_COND_INITIALIZER,
	};
	ret = load_begin(gmm, checkpoint, load, &loader->opts);
	if (!ret && loader->opts.progress)
		ret = fail(-EINVAL, "a streaming load takes no progress callback");
	if (!ret)
		ret = load_check_complete(checkpoint, &loader->opts);
	if (!ret)
		ret = copy_parts(loader) ?: plan_batches(loader);
	if (!ret && !loader->on_demand)
		ret = thread_start(&loader->thread, "gmm-loader", run, loader);
	if (ret) {
		free_loader(loader);
		return ret;
	}
	pthread_mutex_lock(&gmm->lock);
	list_add(&loader->link, &gmm->loaders);
	pthread_mutex_unlock(&gmm->lock);
	*out = loader;
	return 0;
}

/* Returns whether the batch that the caller wants has been loaded, or has failed. */
static bool wait_for_batch(struct gmm_loader *loader, int timeout_ms)
{
	struct timespec deadline;
	int err = 0;

	clock_gettime(CLOCK_MONOTONIC, &deadline);
	deadline.tv_nsec += timeout_ms % 1000 * 1000000L;
	deadline.tv_sec += timeout_ms / 1000 + deadline.tv_nsec / 1000000000;
	deadline.tv_nsec %= 1000000000;

	while (loader->loaded < loader->wanted && !loader->error.err && !err) {
		pthread_cond_broadcast(&loader->changed);
		err = timeout_ms < 0 ? pthread_cond_wait(&loader->changed, &loader->lock) :
				       pthread_cond_clockwait(&loader->changed, &loader->lock,
							      CLOCK_MONOTONIC, &deadline);
	}
	return loader->loaded >= loader->wanted || loader->error.err;
}

int gmm_loader_next(struct gmm_loader *loader, int timeout_ms, struct gmm_list **out)
{
	int ret = loader && out ? context_check(loader->gmm) : fail_null();

	if (ret)
		return ret;
	pthread_mutex_lock(&loader->lock);
	loader->wanted = min_u64(loader->taken + 1, loader->batches.count);
	if (loader->on_demand && loader->loaded < loader->wanted && !loader->error.err)
		load_next_batch(loader);
	if (!wait_for_batch(loader, timeout_ms)) {
		ret = fail(-EAGAIN, "the next tensors are not ready yet");
	} else if (loader->taken < loader->loaded) {
		const struct loader_batch *batch = &loader->batches.at[loader->taken++];

		*out = batch->list;
		loader->bytes_ahead -= batch->bytes;
		pthread_cond_broadcast(&loader->changed);
	} else {
		*out = NULL;
		ret = error_restore(&loader->error);
	}
	pthread_mutex_unlock(&loader->lock);
	return ret;
}

void gmm_loader_close(struct gmm_loader *loader)
{
	/* A forked child does not have the thread. */
	if (!loader || context_inherited(loader->gmm))
		return;
	pthread_mutex_lock(&loader->lock);
	loader->stop = true;
	pthread_cond_broadcast(&loader->changed);
	pthread_mutex_unlock(&loader->lock);
	if (!loader->on_demand)
		pthread_join(loader->thread, NULL);

	pthread_mutex_lock(&loader->gmm->lock);
	list_del(&loader->link);
	pthread_mutex_unlock(&loader->gmm->lock);
	free_loader(loader);
}

void load_close_loaders(struct gmm *gmm)
{
	struct gmm_loader *loader;

	/* Deleting a link that has been popped does nothing. */
	while ((loader = list_pop(&gmm->loaders, struct gmm_loader, link)))
		gmm_loader_close(loader);
}
