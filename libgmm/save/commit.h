/* SPDX-License-Identifier: MIT */
/* Puts a plan's files in the place of a checkpoint, whole and durably or not at all. */
#ifndef SAVE_COMMIT_H
#define SAVE_COMMIT_H

#include "io/tmpfile.h"
#include "save/journal.h"
#include "save/plan.h"

/* What a path may be. */
enum target {
	TARGET_FILE,
	TARGET_EITHER,
	TARGET_FOLDER, /* it is made if need be */
};

/* All zeroes is one that has not begun. */
struct replacement {
	const struct plan *plan;
	struct folder folder;
	char *made; /* the folder's path, if it is to be removed on failure */
	char name[NAME_MAX + 1]; /* of the file; empty if the path is a model's folder */
	struct stat old_weights, old_index; /* all zeroes if there are none */
	unsigned int generation; /* of the shards' names */
	struct draft *drafts; /* one for each shard */
	struct journal journal;
	json_t *old_shards; /* as the commit found them */
	const struct tally *tally; /* if set, its callback can cancel the wait for the lock */
};

/* Composes @plan. replace_end() follows, also on failure. */
int replace_begin(struct replacement *r, const char *path, enum target target, bool durable,
		  struct plan *plan);
/* Gives the shard's file, which the first call creates, or a negative errno. */
int replace_open(struct replacement *r, size_t shard);
/* Says that the shard is written. */
int replace_written(struct replacement *r, size_t shard);
int replace_commit(struct replacement *r);
/* Removes whatever has not been committed. */
void replace_end(struct replacement *r);

#endif /* SAVE_COMMIT_H */
