// SPDX-License-Identifier: MIT
#include <string.h>

#include "core/opts.h"
#include "checkpoint/safetensors/format.h"
#include "graph/scratch_area.h"
#include "graph/graph.h"
#include "stream/stream.h"
#include "tensor/tensor.h"

#define DEFAULT_LIMIT 64
/* So many evicted graphs are remembered, to explain their return. */
#define GHOSTS 256

/* Hashes, of a key and of that with its bindings. They only choose words. */
struct signature {
	uint64_t key, whole;
};

struct cached {
	struct list link;
	struct gmm_graph *graph; /* only the cache's lock holder uses it */
	size_t nr_bindings; /* the caller's */
	struct signature signature;
	char key[];
};

struct gmm_graph_cache {
	struct gmm *gmm;
	struct context_child child;
	struct gmm_graph_cache_opts opts;
	struct gmm_scratch_area *area;

	pthread_mutex_t lock; /* guards the rest, and is held across the callbacks */
	struct list graphs; /* most recently used first */
	struct signature ghosts[GHOSTS];
	struct gmm_graph_cache_info info;
};

static void drop(struct gmm_graph_cache *cache, struct cached *cached)
{
	list_del(&cached->link);
	cache->info.graphs--;
	gmm_graph_destroy(cached->graph);
	free(cached);
}

void gmm_graph_cache_destroy(struct gmm_graph_cache *cache)
{
	struct cached *cached;

	if (!cache || context_inherited(cache->gmm))
		return;
	context_remove(cache->gmm, &cache->child);
	while ((cached = list_pop(&cache->graphs, struct cached, link)))
		drop(cache, cached);
	area_put(cache->area);
	free(cache);
}

static void destroy_child(struct context_child *child)
{
	gmm_graph_cache_destroy(container_of(child, struct gmm_graph_cache, child));
}

int gmm_graph_cache_create(struct gmm *gmm, const struct gmm_graph_cache_opts *theirs,
			   struct gmm_graph_cache **out)
{
	int ret = out ? context_check(gmm) : fail_null();
	struct gmm_graph_cache *cache;

	if (ret)
		return ret;
	cache = calloc(1, sizeof(*cache));
	ret = cache ? opts_read(&cache->opts, theirs) : no_memory();
	if (!ret)
		ret = area_get(gmm, NULL, &cache->area);
	if (ret) {
		free(cache);
		return ret;
	}
	cache->gmm = gmm;
	cache->opts.limit = cache->opts.limit ? cache->opts.limit : DEFAULT_LIMIT;
	cache->child.destroy = destroy_child;
	pthread_mutex_init(&cache->lock, NULL);
	list_init(&cache->graphs);
	context_add(gmm, &cache->child);
	*out = cache;
	return 0;
}

/* A dead id is in no other place: the binding will say what is wrong with it. */
static bool has_moved(const struct gmm_graph *graph, size_t index, gmm_id id)
{
	enum gmm_place place;

	return id != graph->tensors[index].id && !id_place(graph->gmm, id, &place) &&
	       place != graph->bindings[index].place;
}

/* The index of the first binding that is of another kind; or else how many both have. */
static size_t first_misfit(const struct cached *cached, const struct gmm_list *list)
{
	const struct gmm_graph *graph = cached->graph;
	size_t i = 0;

	while (i < min_u64(list->count, cached->nr_bindings) &&
	       !strcmp(list->names[i], graph->bindings[i].name) &&
	       tensor_same_layout(&list->tensors[i], &graph->tensors[i]) &&
	       !has_moved(graph, i, list->tensors[i].id))
		i++;
	return i;
}

/* Gives the graph that fits; or else NULL, and in *@nearest the latest with the key, if any. */
static struct cached *find(struct gmm_graph_cache *cache, const char *key,
			   const struct gmm_list *list, struct cached **nearest)
{
	struct cached *cached;

	list_for_each_entry(cached, &cache->graphs, link) {
		if (strcmp(cached->key, key) != 0)
			continue;
		if (list->count == cached->nr_bindings && first_misfit(cached, list) == list->count)
			return cached;
		if (!*nearest)
			*nearest = cached;
	}
	return NULL;
}

static struct signature signature_of(const char *key, const struct gmm_list *list)
{
	struct signature signature = { checksum(key, strlen(key)) };

	signature.whole = signature.key;
	for (size_t i = 0; i < list->count; i++) {
		const struct gmm_tensor *t = &list->tensors[i];

		signature.whole = safetensors_layout_add(signature.whole, list->names[i], t->dtype,
							 t->ndim, t->shape);
	}
	return signature;
}

static void word_misfit(const struct cached *cached, const struct gmm_list *list)
{
	const struct gmm_graph *graph = cached->graph;
	size_t i = first_misfit(cached, list);

	if (i == min_u64(list->count, cached->nr_bindings))
		error_set("there are %zu bindings, and there were %zu", list->count,
			  cached->nr_bindings);
	else if (strcmp(list->names[i], graph->bindings[i].name) != 0)
		error_set("binding %zu is \"%s\", and was \"%s\"", i, list->names[i],
			  graph->bindings[i].name);
	else if (!tensor_same_layout(&list->tensors[i], &graph->tensors[i]))
		error_set("binding \"%s\" is %s, and was %s", list->names[i],
			  layout_of(&list->tensors[i]), layout_of(&graph->tensors[i]));
	else
		error_set("binding \"%s\" is in another place than it was", list->names[i]);
}

/* Words the reason for a capture as the thread's message. Returns whether the key is known. */
static bool word_reason(const struct gmm_graph_cache *cache, struct signature signature,
			const struct cached *nearest, const struct gmm_list *list)
{
	bool had_key = false, had_graph = false;

	for (size_t i = 0; i < min_u64(cache->info.evictions, GHOSTS); i++) {
		had_key |= cache->ghosts[i].key == signature.key;
		had_graph |= cache->ghosts[i].whole == signature.whole;
	}
	if (nearest && !had_graph)
		word_misfit(nearest, list);
	else if (had_key)
		error_set("%s was evicted, to keep the limit of %zu",
			  had_graph ? "its graph" : "the key's last graph", cache->opts.limit);
	else
		error_set("the key is new");
	return nearest || had_key;
}

static int record_graph(struct gmm_graph_cache *cache, struct gmm_stream *stream,
			const struct gmm_list *list, gmm_record_fn record, void *arg,
			struct gmm_graph **out)
{
	struct saved_error error = {};
	int ret = gmm_capture_begin(stream);

	if (ret)
		return ret;
	error_save(&error, record(arg, stream, list));
	if (!error.err)
		return gmm_capture_end(stream, list,
				       GMM_OPTS(gmm_capture_opts, .area = cache->area), out);
	capture_abandon(stream);
	return error_restore(&error);
}

/* Takes @graph over, on failure too. */
static int insert(struct gmm_graph_cache *cache, const char *key, const struct gmm_list *list,
		  struct gmm_graph *graph)
{
	struct cached *cached = malloc(sizeof(*cached) + strlen(key) + 1);

	if (!cached) {
		gmm_graph_destroy(graph);
		return no_memory();
	}
	*cached = (struct cached){ {}, graph, list->count, signature_of(key, list) };
	memcpy(cached->key, key, strlen(key) + 1);
	graph_own(graph);

	if (cache->info.graphs == cache->opts.limit) {
		struct cached *oldest = container_of(cache->graphs.prev, struct cached, link);

		cache->ghosts[cache->info.evictions++ % GHOSTS] = oldest->signature;
		drop(cache, oldest);
	}
	list_add(&cached->link, &cache->graphs);
	cache->info.graphs++;
	cache->info.captures++;
	counter_add(cache->gmm->counters, GMM_COUNTER_GRAPH_MISSES, 1);
	return 0;
}

static int reuse(struct gmm_graph_cache *cache, struct cached *cached, const struct gmm_list *list)
{
	bool same = true;
	int ret;

	list_del(&cached->link);
	list_add(&cached->link, &cache->graphs);
	for (size_t i = 0; i < list->count; i++)
		same &= list->tensors[i].id == cached->graph->tensors[i].id &&
			list->tensors[i].offset == cached->graph->tensors[i].offset;
	/* What a capture would refuse must not depend on whether one is needed. */
	ret = same ? 0 : check_apart(list) ?: gmm_graph_bind(cached->graph, list, NULL);
	cache->info.hits += !ret;
	cache->info.rebinds += !ret && !same;
	counter_add(cache->gmm->counters, GMM_COUNTER_GRAPH_HITS, !ret);
	return ret;
}

/* Leaves the graph first in the list. */
static int obtain(struct gmm_graph_cache *cache, struct gmm_stream *stream, const char *key,
		  const struct gmm_list *list, gmm_record_fn record, void *arg)
{
	struct cached *nearest = NULL, *cached = find(cache, key, list, &nearest);
	struct saved_error why = {};
	struct gmm_graph *graph = NULL;
	bool known;
	int ret;

	if (cached)
		return reuse(cache, cached, list);

	known = word_reason(cache, signature_of(key, list), nearest, list);
	/* A copy, since the callback may call the library. */
	error_save(&why, -ENOENT);
	if (cache->opts.explain)
		cache->opts.explain(cache->opts.explain_arg, key, why.text);

	ret = record_graph(cache, stream, list, record, arg, &graph);
	if (graph)
		ret = insert(cache, key, list, graph);
	cache->info.recaptures += !ret && known;
	return ret;
}

static int check_cache(const struct gmm_graph_cache *cache)
{
	return cache ? context_check(cache->gmm) : fail(-EINVAL, "the graph cache is NULL");
}

static int check_tensors(const struct gmm_list *list)
{
	int ret = tensor_list_check(list, true);
	uint64_t extent;

	for (size_t i = 0; !ret && i < list->count; i++) {
		ret = tensor_extent(&list->tensors[i], &extent);
		if (ret)
			tensor_list_prefix_error(list, i);
	}
	return ret;
}

int gmm_graph_cache_launch(struct gmm_graph_cache *cache, struct gmm_stream *stream,
			   const char *key, const struct gmm_list *bindings, gmm_record_fn record,
			   void *arg)
{
	int ret = key && record ? check_cache(cache) : fail_null();

	if (!ret)
		ret = stream_check(stream);
	if (!ret && stream->gmm != cache->gmm)
		ret = fail(-EINVAL, "the stream and the cache belong to different contexts");
	if (!ret)
		ret = check_tensors(bindings);
	if (ret)
		return ret;

	pthread_mutex_lock(&cache->lock);
	ret = obtain(cache, stream, key, bindings, record, arg);
	if (!ret)
		ret = gmm_graph_launch(list_first(&cache->graphs, struct cached, link)->graph,
				       stream);
	else if (ret == -ESTALE)
		counter_add(cache->gmm->counters, GMM_COUNTER_REFUSALS, 1);
	pthread_mutex_unlock(&cache->lock);
	return ret ? fail_in(ret, "graph \"%s\"", key) : 0;
}

int gmm_graph_cache_query(struct gmm_graph_cache *cache, struct gmm_graph_cache_info *theirs)
{
	struct gmm_graph_cache_info info;
	int ret = check_cache(cache);

	if (ret)
		return ret;
	pthread_mutex_lock(&cache->lock);
	info = cache->info;
	pthread_mutex_unlock(&cache->lock);
	return info_write(theirs, &info);
}
