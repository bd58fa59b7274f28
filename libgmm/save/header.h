/* SPDX-License-Identifier: MIT */
/* The JSON of a plan's headers and of its index. */
#ifndef SAVE_HEADER_H
#define SAVE_HEADER_H

#include <string.h>

#include "save/plan.h"

static inline bool is_own_key(const char *key)
{
	return !strncmp(key, "gmm.", strlen("gmm."));
}

/* Sets the shard's header, and points its runs to the blanks for their checksums. */
int compose_header(const struct plan *plan, struct shard_plan *shard);

/*
 * Fills in the remaining blanks, once the checksums of the shard's data are known. The last
 * shard lists the others, so it is finished last.
 */
void compose_finish(const struct plan *plan, struct shard_plan *shard);

/* @generation is as for shard_name(). The caller frees *@text. */
int compose_index(const struct plan *plan, unsigned int generation, char **text, size_t *size);

/* Generation 0 has the usual names. The others are for when those are taken. */
#define SHARD_NAME_MAX 80
void shard_name(char name[SHARD_NAME_MAX], unsigned int generation, size_t index, size_t count);

#endif /* SAVE_HEADER_H */
