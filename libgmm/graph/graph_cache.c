// SPDX-License-Identifier: MIT
#include <string.h>

#include "core/opts.h"
#include "checkpoint/safetensors/format.h"
#include "graph/graph.h"
#include "graph/scratch_area.h"
#include "stream/stream.h"
#include "tensor/tensor.h"

#define DEFAULT_LIMIT 64
/* How many evicted graphs are remembered, to explain why one is captured again. */
#define EVICTED_MAX 256

/* Hashes of a key, and of the key with its bindings. They only select an explanation. */
struct graph_signature {
	uint64_t key, whole;
};

struct cached_graph {
	struct list link;
	struct gmm_graph *graph; /* used only under the cache's lock */
	size_t nr_bindings; /* without scratch */
	struct graph_signature signature;
	char key[];
};

struct gmm_graph_cache {
	struct gmm *gmm;
	struct context_child child;
	struct gmm_graph_cache_opts opts;
	struct gmm_scratch_area *area;

	pthread_mutex_t lock; /* protects the rest, and is held across the callbacks */
	struct list graphs; /* most recently used first */
	struct graph_signature evicted[EVICTED_MAX];
	struct gmm_graph_cache_info info;
};

static void drop(struct gmm_graph_cache *cache, struct cached_graph *cached)
{
	list_del(&cached->link);
	cache->info.graphs--;
	gmm_graph_destroy(cached->graph);
	free(cached);
}

void gmm_graph_cache_destroy(struct gmm_graph_cache *cache)
{
	struct cached_graph *cached;

	if (!cache || context_inherited(cache->gmm))
		return;
	context_remove(cache->gmm, &cache->child);
	while ((cached = list_pop(&cache->graphs, struct cached_graph, link)))
		drop(cache, cached);
	scratch_area_put(cache->area);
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
		ret = scratch_area_get(gmm, NULL, &cache->area);
	if (ret) {
		free(cache);
		return ret;
	}
	cache->gmm = gmm;
	cache->opts.limit = cache->opts.limit ? cache->opts.limit : DEFAULT_LIMIT;
	pthread_mutex_init(&cache->lock, NULL);
	list_init(&cache->graphs);
	context_add(gmm, &cache->child, destroy_child);
	*out = cache;
	return 0;
}

/* Returns false for a dead id, which gmm_graph_bind() then reports. */
static bool place_differs(const struct gmm_graph *graph, size_t index, gmm_id id)
{
	enum gmm_place place;

	return id != graph->tensors[index].id && !id_place(graph->gmm, id, &place) &&
	       place != graph->bindings[index].place;
}

/* Returns the index of the first binding that differs, or else the smaller of the two counts. */
static size_t first_mismatch(const struct cached_graph *cached, const struct gmm_list *list)
{
	const struct gmm_graph *graph = cached->graph;
	size_t i = 0;

	while (i < min_u64(list->count, cached->nr_bindings) &&
	       !strcmp(list->names[i], graph->bindings[i].name) &&
	       tensor_same_layout(&list->tensors[i], &graph->tensors[i]) &&
	       !place_differs(graph, i, list->tensors[i].id))
		i++;
	return i;
}

/* Returns the matching graph, or NULL. *@nearest is the most recent other graph with @key. */
static struct cached_graph *find(struct gmm_graph_cache *cache, const char *key,
				 const struct gmm_list *list, struct cached_graph **nearest)
{
	struct cached_graph *cached;

	list_for_each_entry(cached, &cache->graphs, link) {
		if (strcmp(cached->key, key) != 0)
			continue;
		if (list->count == cached->nr_bindings &&
		    first_mismatch(cached, list) == list->count)
			return cached;
		if (!*nearest)
			*nearest = cached;
	}
	return NULL;
}

static struct graph_signature signature_of(const char *key, const struct gmm_list *list)
{
	struct graph_signature signature = { checksum(key, strlen(key)) };

	signature.whole = signature.key;
	for (size_t i = 0; i < list->count; i++) {
		const struct gmm_tensor *t = &list->tensors[i];

		signature.whole = safetensors_layout_add(signature.whole, list->names[i], t->dtype,
							 t->ndim, t->shape);
	}
	return signature;
}

static void format_mismatch(const struct cached_graph *cached, const struct gmm_list *list)
{
	const struct gmm_graph *graph = cached->graph;
	size_t i = first_mismatch(cached, list);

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

/* Sets the thread's message to the reason for a capture. Returns whether the key is known. */
static bool format_reason(const struct gmm_graph_cache *cache, struct graph_signature signature,
			  const struct cached_graph *nearest, const struct gmm_list *list)
{
	bool had_key = false, had_graph = false;

	for (size_t i = 0; i < min_u64(cache->info.evictions, EVICTED_MAX); i++) {
		had_key |= cache->evicted[i].key == signature.key;
		had_graph |= cache->evicted[i].whole == signature.whole;
	}
	if (nearest && !had_graph)
		format_mismatch(nearest, list);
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

/* Takes ownership of @graph, also on failure. */
static int insert(struct gmm_graph_cache *cache, const char *key, const struct gmm_list *list,
		  struct gmm_graph *graph)
{
	struct cached_graph *cached = malloc(sizeof(*cached) + strlen(key) + 1);

	if (!cached) {
		gmm_graph_destroy(graph);
		return no_memory();
	}
	*cached = (struct cached_graph){ {}, graph, list->count, signature_of(key, list) };
	memcpy(cached->key, key, strlen(key) + 1);
	graph_take_ownership(graph);

	if (cache->info.graphs == cache->opts.limit) {
		struct cached_graph *oldest =
			container_of(cache->graphs.prev, struct cached_graph, link);

		cache->evicted[cache->info.evictions++ % EVICTED_MAX] = oldest->signature;
		drop(cache, oldest);
	}
	list_add(&cached->link, &cache->graphs);
	cache->info.graphs++;
	cache->info.captures++;
	counter_add(cache->gmm->counters, GMM_COUNTER_GRAPH_MISSES, 1);
	return 0;
}

static int reuse(struct gmm_graph_cache *cache, struct cached_graph *cached,
		 const struct gmm_list *list)
{
	bool same = true;
	int ret;

	list_del(&cached->link);
	list_add(&cached->link, &cache->graphs);
	for (size_t i = 0; i < list->count; i++)
		same &= list->tensors[i].id == cached->graph->tensors[i].id &&
			list->tensors[i].offset == cached->graph->tensors[i].offset;
	/* Refuses what a capture would, so that a hit and a miss accept the same tensors. */
	ret = same ? 0 : graph_check_disjoint(list) ?: gmm_graph_bind(cached->graph, list, NULL);
	cache->info.hits += !ret;
	cache->info.rebinds += !ret && !same;
	counter_add(cache->gmm->counters, GMM_COUNTER_GRAPH_HITS, !ret);
	return ret;
}

/* On success the graph is first in the list. */
static int find_or_capture(struct gmm_graph_cache *cache, struct gmm_stream *stream,
			   const char *key, const struct gmm_list *list, gmm_record_fn record,
			   void *arg)
{
	struct cached_graph *nearest = NULL, *cached = find(cache, key, list, &nearest);
	struct saved_error why = {};
	struct gmm_graph *graph = NULL;
	bool known;
	int ret;

	if (cached)
		return reuse(cache, cached, list);

	known = format_reason(cache, signature_of(key, list), nearest, list);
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
	ret = find_or_capture(cache, stream, key, bindings, record, arg);
	if (!ret)
		ret = gmm_graph_launch(list_first(&cache->graphs, struct cached_graph, link)->graph,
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
	info = with_lock(&cache->lock, cache->info);
	return info_write(theirs, &info);
}
