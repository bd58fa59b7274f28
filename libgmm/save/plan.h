/* SPDX-License-Identifier: MIT */
/*
 * A plan says where every byte of a save goes, before any is written. It depends only on names,
 * layouts and options.
 */
#ifndef SAVE_PLAN_H
#define SAVE_PLAN_H

#include "save/pipeline.h"
#include "json/jansson.h"

struct save_entry {
	/* plan_make() copies its name. Its shape and strides must outlive plan_format_headers(). */
	struct gmm_writer_entry entry;
	struct tensor_input input;
	uint64_t bytes;

	const struct save_entry *base; /* if it is a view */
	bool tied;
	bool has_views;
	/* A tie that is stored under each name has no @base. Its data is a copy of @original's. */
	const struct save_entry *original;
	const struct save_entry *next_copy; /* links the copies, starting at the original */
	size_t shard;
	uint64_t offset; /* from the start of the shard's data */
	struct write_extent *range; /* NULL for a view */
};

/* One file. */
struct shard_plan {
	struct save_entry **entries; /* those with data, in its order; then the views */
	struct write_extent *ranges;
	size_t nr_ranges, nr_views;
	char *header; /* starts with its length, and holds the extents' checksums */
	uint64_t header_size, data_size;
	char *unlisted_sums; /* holds them instead, if the header has only their checksum */
	size_t sums_size;
	/* Offsets in @header of the placeholders that save_finish_header() fills in, or 0. */
	size_t data_sum_at, shard_sums_at, header_sum_at;
	uint64_t header_sum;
};

struct save_plan {
	/* The caller fills in each @entry and @input, and then calls plan_make(). */
	struct save_entry *entries;
	size_t count;

	struct shard_plan *shards;
	size_t nr_shards;
	uint64_t data_size;
	bool checksums;
	bool copies; /* tied tensors are stored under each name */
	json_t *metadata;
	json_t *index_extras; /* or NULL */
	struct save_entry **sorted;
	struct write_extent *ranges;
	char *names;
};

int plan_init(struct save_plan *plan, size_t count);
int plan_make(struct save_plan *plan, const struct gmm_save_opts *opts);
/* Unlike the options, accepts gmm's own keys. */
int plan_set_metadata(struct save_plan *plan, const char *key, const char *value);
/* Formats the headers, with placeholders for the checksums. */
int plan_format_headers(struct save_plan *plan);
void plan_release(struct save_plan *plan);

/* Shards are always hashed, since only their data tells those of two saves apart. */
static inline bool plan_hashes(const struct save_plan *plan)
{
	return plan->checksums || plan->nr_shards > 1;
}

static inline bool stores_ties_once(uint32_t flags)
{
	return flags & (GMM_SAVE_TIES_ONCE | GMM_SAVE_KEEP_VIEWS);
}

/* Turns the entries that share memory into views. They were made from @tensors, in order. */
int plan_find_ties(struct save_plan *plan, const struct gmm_tensor *tensors, uint32_t flags);

#endif /* SAVE_PLAN_H */
