/* SPDX-License-Identifier: MIT */
/* The index of a sharded checkpoint. A map is its "weight_map", which the caller releases. */
#ifndef CHECKPOINT_INDEX_H
#define CHECKPOINT_INDEX_H

#include <limits.h>

#include "checkpoint/checkpoint.h"
#include "json/jansson.h"

/* Reads @file as an index. Sets *@map to NULL if it does not look like one. */
int index_read(const struct shard *file, json_t **map);
/* Reads an index by name. Returns 0 and no map if it is missing, special or damaged. */
int index_read_at(int dir_fd, const char *name, json_t **map);
/* Looks for an index that lists model.safetensors and other files. Returns 1 and its name. */
int index_find_over_single(int dir_fd, char name[NAME_MAX + 1]);
/* Opens the shards that @map lists, in the order of their names. */
int index_open_shards(struct gmm_checkpoint *checkpoint, struct source *index, json_t *map);

#endif /* CHECKPOINT_INDEX_H */
