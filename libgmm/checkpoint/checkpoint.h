/* SPDX-License-Identifier: MIT */
#ifndef CHECKPOINT_CHECKPOINT_H
#define CHECKPOINT_CHECKPOINT_H

#include <limits.h>

#include "checkpoint/shard.h"

struct checkpoint_pair {
	const char *key;
	const json_t *value;
};

struct gmm_checkpoint {
	char *path; /* of its file or its index */
	struct shard *shards;
	size_t nr_shards;
	const struct shard *suspect; /* one with a mismatch, or NULL */
	VEC(struct entry *) entries;
	struct names names;
	VEC(struct view) copies; /* the ties that stand for entries with data */
	VEC(struct checkpoint_pair) metadata;
};

/* These leave it to the caller to name the file. */
int checkpoint_read(const struct entry *entry, uint64_t offset, void *buf, size_t size,
		    bool verify);
int checkpoint_check_header(const struct gmm_checkpoint *checkpoint, bool verify);
int checkpoint_check_readable(const struct gmm_checkpoint *checkpoint, bool verify);

/* Checks the arguments of a public call that takes an index. */
int checkpoint_entry_at(const struct gmm_checkpoint *checkpoint, size_t index,
			const struct entry **out);
/* NULL if there is none. */
const struct entry *checkpoint_entry(const struct gmm_checkpoint *checkpoint, const char *name);
const char *checkpoint_value(const struct gmm_checkpoint *checkpoint, const char *key);

/* The file or index that @path stands for, to be freed. */
int locate(const char *path, char **out);
/* @name beside the file @path, to be freed; or NULL. Links are not resolved. */
char *path_beside(const char *path, const char *name);
bool ends_in(const char *name, const char *suffix);

/* Gives the weight_map if the file, which is open, is an index; or else NULL. */
int index_read(const struct shard *file, json_t **map);
/* The same for a name in a folder. What is missing, special or damaged gives 0 and NULL. */
int index_read_at(int folder, const char *name, json_t **map);
/* 1, with the index's name, if one in the folder names model.safetensors and further files. */
int index_find_over_single(int folder, char name[NAME_MAX + 1]);
/* Opens the shards that it names, in the order of their names. */
int index_open_shards(struct gmm_checkpoint *checkpoint, json_t *map);
/* Refuses shards that are not of one save. */
int shard_set_check(struct gmm_checkpoint *checkpoint);

/* Comes when all names with data are entered. Points each name of a copy to a tie instead. */
int copies_tie(struct gmm_checkpoint *checkpoint);

#endif /* CHECKPOINT_CHECKPOINT_H */
