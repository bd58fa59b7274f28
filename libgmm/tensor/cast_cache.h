/* SPDX-License-Identifier: MIT */
/*
 * The cast cache's table of results. A result is *cached*, so that a lookup finds it, from when its
 * cast is queued until its source is invalidated, it is found to be outdated, or it is evicted. It
 * is *held* while a caller has a reference to it or a graph is bound to it. A result that is
 * neither is *pending free*: its storage is freed as soon as no lock is held.
 *
 * gmm.observer_lock protects the table, since observers are notified under that lock.
 */
#ifndef TENSOR_CAST_CACHE_H
#define TENSOR_CAST_CACHE_H

#include "pool/heap.h"
#include "storage/storage.h"

/* The source of a result, and how it was cast. */
struct cast_key {
	struct gmm_tensor source;
	uint64_t version;
	uint32_t dtype, flags;
	enum gmm_place place;
};

struct cast_result {
	/* These do not change once it is cached. */
	struct cast_cache *table;
	struct cast_key key;
	struct gmm_tensor tensor;
	uint64_t version; /* of @tensor, after the cast */
	struct fence cast;
	uint64_t digests[2]; /* of the source and of itself, with GMM_DEBUG=verify */
	uint64_t bytes;

	size_t refs;
	bool cached, pending_free;
	struct observer on_source, on_result;
	struct span node; /* keyed by the hash of @key, while it is cached */
	struct list link; /* in the idle list, the pending_free list, or none */
	struct list sibling; /* in the list of all results */
};

/* Gets the context's table, which the first call creates. */
int cast_cache_get(struct gmm *gmm, struct cast_cache **out);

/* Returns a reference to the result for @key, or NULL if this version of the source has none. */
struct cast_result *cast_cache_lookup(struct cast_cache *table, const struct cast_key *key);
/* Creates a result with one reference, and storage allocated on @stream. It is not cached yet. */
int cast_cache_new_result(struct cast_cache *table, const struct cast_key *key,
			  struct gmm_stream *stream, struct cast_result **out);

/* Counts a miss, and caches @result if it fits and its source is alive. Caller has a reference. */
void cast_cache_insert(struct cast_result *result);
/* Stops lookups from finding @result. Caller has a reference. */
void cast_cache_remove(struct cast_result *result);
void cast_cache_count_hit(struct cast_result *result);
/* Drops a reference to each of @results that is not NULL. */
void cast_cache_put(struct cast_cache *table, struct cast_result **results, size_t count);

/* Returns the key of the result that @s stores, or NULL. Caller holds gmm.observer_lock. */
const struct cast_key *cast_cache_key_of(const struct storage *s);

#endif /* TENSOR_CAST_CACHE_H */
