/* SPDX-License-Identifier: MIT */
#ifndef LIBGMM_GRAPH_CACHE_H
#define LIBGMM_GRAPH_CACHE_H

#include <libgmm/graph.h>

#ifdef __cplusplus
extern "C" {
#endif

/*
 * Caches graphs by the caller's key and their bindings' names, layouts and places. If only
 * the tensors differ, the graph is rebound; otherwise it is captured again. The graphs
 * share one scratch area.
 */
struct gmm_graph_cache;

/**
 * typedef gmm_explain_fn - receives the reason why a graph is about to be captured
 * @arg: The caller's argument
 * @key: Its key
 * @why: A sentence, safe to print, such as which binding has which new shape
 */
typedef void (*gmm_explain_fn)(void *arg, const char *key, const char *why);

/**
 * struct gmm_graph_cache_opts - options of gmm_graph_cache_create()
 * @size: sizeof(struct gmm_graph_cache_opts)
 * @limit: The most graphs to keep; 0 for 64. The least recently used is evicted first.
 * @explain: May be NULL. It must not call any function on the cache.
 * @explain_arg: Passed to it
 */
struct gmm_graph_cache_opts {
	size_t size;
	size_t limit;
	gmm_explain_fn explain;
	void *explain_arg;
};

/**
 * gmm_graph_cache_create() - create an empty graph cache
 * @gmm: The context
 * @opts: Options, or NULL
 * @out: The cache
 *
 * Return: 0 or a negative errno.
 */
int gmm_graph_cache_create(struct gmm *gmm, const struct gmm_graph_cache_opts *opts,
			   struct gmm_graph_cache **out);

/**
 * gmm_graph_cache_destroy() - release a cache; launches already queued still run
 * @cache: The cache, or NULL. No other call on it may be in progress.
 */
void gmm_graph_cache_destroy(struct gmm_graph_cache *cache);

/**
 * typedef gmm_record_fn - queues the operations of a graph
 * @arg: The caller's argument
 * @stream: A stream that is capturing
 * @bindings: The only storage that the operations may use, besides scratch
 *
 * It must not call any function on the cache. Put its other inputs in the key.
 *
 * Return: 0 or a negative errno.
 */
typedef int (*gmm_record_fn)(void *arg, struct gmm_stream *stream, const struct gmm_list *bindings);

/**
 * gmm_graph_cache_launch() - launch a graph on these tensors, capturing it if needed
 * @cache: The cache
 * @stream: A stream of the same context
 * @key: Any text
 * @bindings: As for gmm_capture_end(), so without overlaps, and in the same order
 *	each time
 * @record: Called only for a capture
 * @arg: Passed to it
 *
 * Return: 0, what @record returned, or another negative errno.
 */
int gmm_graph_cache_launch(struct gmm_graph_cache *cache, struct gmm_stream *stream,
			   const char *key, const struct gmm_list *bindings, gmm_record_fn record,
			   void *arg);

/**
 * struct gmm_graph_cache_info - a graph cache's statistics
 * @size: sizeof(struct gmm_graph_cache_info), set by the caller
 * @graphs: How many are cached
 * @hits: Launches that found their graph
 * @rebinds: Hits that rebound the graph to other tensors
 * @captures: Graphs that were captured
 * @recaptures: Captures whose key was in the cache, or had been evicted recently
 * @evictions: Graphs that were evicted to stay within the limit
 */
struct gmm_graph_cache_info {
	size_t size;
	uint64_t graphs;
	uint64_t hits;
	uint64_t rebinds;
	uint64_t captures;
	uint64_t recaptures;
	uint64_t evictions;
};

/**
 * gmm_graph_cache_query() - get a graph cache's statistics
 * @cache: The cache
 * @info: Receives the result
 *
 * Return: 0 or a negative errno.
 */
int gmm_graph_cache_query(struct gmm_graph_cache *cache, struct gmm_graph_cache_info *info);

#ifdef __cplusplus
}
#endif

#endif /* LIBGMM_GRAPH_CACHE_H */
