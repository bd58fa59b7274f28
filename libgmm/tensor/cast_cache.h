/* SPDX-License-Identifier: MIT */
/*
 * The cast cache's table of *results*. One is *findable* from when its cast is
 * queued until its source dies, it turns out to be outdated, or it is evicted.
 * It is *held* while a caller has a loan of it or a graph is bound to it. One that
 * is neither is *doomed*, and its storage is freed as soon as no lock is held.
 *
 * gmm.observer_lock guards the table, since that is where deaths arrive.
 */
#ifndef TENSOR_CAST_CACHE_TABLE_H
#define TENSOR_CAST_CACHE_TABLE_H

#include "pool/heap.h"

/* What a result is a cast of. */
struct recipe {
	struct gmm_tensor source;
	uint64_t version;
	uint32_t dtype, flags;
	enum gmm_place place;
};

struct result {
	/* These do not change once it is findable. */
	struct results *table;
	struct recipe recipe;
	struct gmm_tensor tensor;
	uint64_t version; /* its own, after the cast */
	struct fence cast;
	uint64_t digests[2]; /* of the source and of itself, with GMM_DEBUG=verify */
	uint64_t bytes;

	size_t loans;
	bool findable, doomed;
	struct observer on_source, on_itself;
	struct span node; /* by the hash of its recipe, while it is findable */
	struct list link; /* among the idle or the doomed, or in no list */
	struct list sibling; /* among all */
};

/* Makes the context's table at the first call. */
int results_of(struct gmm *gmm, struct results **out);

/* Each gives a loan. The first is NULL if there is none for this version of the source. */
struct result *result_find(struct results *table, const struct recipe *recipe);
/* It has storage, allocated on @stream, but is not findable yet. */
int result_create(struct results *table, const struct recipe *recipe, struct gmm_stream *stream,
		  struct result **out);

/* These take a result that is on loan. */
void result_publish(struct result *result);
void result_withdraw(struct result *result);
void result_count_hit(struct result *result);
/* Ends the loans of those that are not NULL. */
void results_return(struct results *table, struct result **results, size_t count);

/* Under gmm.observer_lock. What a storage is a cast of, or NULL if it is no result. */
const struct recipe *result_recipe(const struct storage *s);

#endif /* TENSOR_CAST_CACHE_TABLE_H */
