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

/* Formats the shard's header, and points its extents to the placeholders for their checksums. */
int save_format_header(const struct save_plan *plan, struct shard_plan *shard);

/*
 * Fills in the remaining placeholders, once the checksums of the shard's data are known. The last
 * shard lists the others, so it must be finished last.
 */
void save_finish_header(const struct save_plan *plan, struct shard_plan *shard);

/* Formats the index. @generation is as for save_shard_name(). The caller frees *@text. */
int save_format_index(const struct save_plan *plan, unsigned int generation, char **text,
		      size_t *size);

/* Generation 0 has the usual names. Later ones are used when those are taken. */
#define SHARD_NAME_MAX 80
void save_shard_name(char name[SHARD_NAME_MAX], unsigned int generation, size_t index,
		     size_t count);

#endif /* SAVE_HEADER_H */
