/* SPDX-License-Identifier: MIT */
/*
 * A *plan* says where every byte of a save goes, before any is written. It
 * depends on names, layouts and options, and on nothing else.
 */
#ifndef FILE_PLAN_H
#define FILE_PLAN_H

#include "file/emit.h"
#include "file/json.h"

struct item {
	/* plan_make() copies its name. Its shape and strides must last until plan_compose(). */
	struct gmm_writer_entry entry;
	struct input input;
	uint64_t bytes;

	const struct item *base; /* if it is a view */
	bool tied;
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
};

struct plan {
	/* The caller fills in the items' entries and inputs, and then calls plan_make(). */
	struct item *items;
	size_t count;

	struct shard_plan *shards;
	size_t nr_shards;
	uint64_t data_size;
	bool checksums;
	json_t *metadata;
	struct item **sorted;
	struct run *runs;
	char *names;
};

int plan_init(struct plan *plan, size_t count);
int plan_make(struct plan *plan, const struct gmm_save_opts *opts);
/* Unlike the options, this takes gmm's own keys. */
int plan_set_metadata(struct plan *plan, const char *key, const char *value);
/* Makes the headers. @folder says that it is a model's folder that gets the files. */
int plan_compose(struct plan *plan, bool folder);
void plan_release(struct plan *plan);

/* Turns the items that share memory into views. They were made from @tensors, in order. */
int plan_share(struct plan *plan, const struct gmm_tensor *tensors, bool keep_views);

#endif /* FILE_PLAN_H */
