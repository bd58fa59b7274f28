/* SPDX-License-Identifier: MIT */
/*
 * A *plan* says where every byte of a save goes, before any is written. It
 * depends on names, layouts and options, and on nothing else.
 */
#ifndef SAVE_PLAN_H
#define SAVE_PLAN_H

#include "save/pipeline.h"
#include "json/jansson.h"

struct item {
	/* plan_make() copies its name. Its shape and strides must last until plan_compose(). */
	struct gmm_writer_entry entry;
	struct input input;
	uint64_t bytes;

	const struct item *base; /* if it is a view */
	bool tied;
	bool has_views;
	/* A tie that is stored under each name has no @base. Its data is a copy of @original's. */
	const struct item *original;
	const struct item *next_copy; /* a list, from the original */
	size_t shard;
	uint64_t offset; /* from the start of the shard's data */
	struct run *run; /* unless it is a view */
};

/* One file. */
struct shard_plan {
	struct item **items; /* those with data in its order, then the views */
	struct run *runs;
	size_t nr_runs, nr_views;
	char *header; /* with its length in front; the runs' checksums lie in it */
	uint64_t header_size, data_size;
	char *unlisted_sums; /* or here, if the header gets only their checksum */
	size_t sums_size;
	/* Where the blanks lie in @header that compose_finish() fills in, or 0. */
	size_t data_sum_at, shard_sums_at, header_sum_at;
	uint64_t header_sum;
};

struct plan {
	/* The caller fills in the items' entries and inputs, and then calls plan_make(). */
	struct item *items;
	size_t count;

	struct shard_plan *shards;
	size_t nr_shards;
	uint64_t data_size;
	bool checksums;
	bool copies; /* of tied tensors are stored */
	json_t *metadata;
	json_t *index_extras; /* or NULL */
	struct item **sorted;
	struct run *runs;
	char *names;
};

int plan_init(struct plan *plan, size_t count);
int plan_make(struct plan *plan, const struct gmm_save_opts *opts);
/* Unlike the options, this takes gmm's own keys. */
int plan_set_metadata(struct plan *plan, const char *key, const char *value);
/* Makes the headers, with blanks for the checksums. */
int plan_compose(struct plan *plan);
void plan_release(struct plan *plan);

/* Shards are always hashed, since only their data tells those of two saves apart. */
static inline bool plan_hashes(const struct plan *plan)
{
	return plan->checksums || plan->nr_shards > 1;
}

static inline bool stores_ties_once(uint32_t flags)
{
	return flags & (GMM_SAVE_TIES_ONCE | GMM_SAVE_KEEP_VIEWS);
}

/* Turns the items that share memory into views. They were made from @tensors, in order. */
int plan_share(struct plan *plan, const struct gmm_tensor *tensors, uint32_t flags);

#endif /* SAVE_PLAN_H */
