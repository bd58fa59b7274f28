/* SPDX-License-Identifier: MIT */
/* A map from strings to strings, in the file's order. It does not own the strings. */
#ifndef CHECKPOINT_METADATA_H
#define CHECKPOINT_METADATA_H

#include <stdbool.h>

#include "core/vec.h"

struct metadata_pair {
	const char *key;
	const char *value; /* may contain NULs */
	size_t length; /* of @value */
};

/* All zeroes is an empty map. */
struct metadata {
	VEC(struct metadata_pair) pairs;
	struct metadata_pair **sorted;
};

/* Makes @pairs searchable. A repeated key stays in its first place, with one of its values. */
int metadata_index(struct metadata *metadata, bool last_wins);
/* Returns NULL if @key is absent. */
const struct metadata_pair *metadata_find(const struct metadata *metadata, const char *key);
/* Frees the map, and leaves it empty. */
void metadata_clear(struct metadata *metadata);

#endif /* CHECKPOINT_METADATA_H */
