/* SPDX-License-Identifier: MIT */
/* Replaces a checkpoint with a plan's files, atomically and durably. */
#ifndef SAVE_COMMIT_H
#define SAVE_COMMIT_H

#include "io/tmpfile.h"
#include "save/journal.h"
#include "save/plan.h"

/* What the path of a save may refer to. */
enum save_path_kind {
	SAVE_TO_FILE,
	SAVE_TO_EITHER,
	SAVE_TO_DIR, /* created if it does not exist */
};

/* All zeroes is a commit that has not begun. */
struct commit {
	const struct save_plan *plan;
	struct dir dir;
	char *made; /* the directory's path, if it is to be removed on failure */
	char name[NAME_MAX + 1]; /* of the file; empty if the path is a model's directory */
	struct stat old_weights, old_index; /* all zeroes if there are none */
	unsigned int generation; /* of the shards' names */
	struct tmp_file *tmps; /* one for each shard */
	struct journal journal;
	json_t *old_shards; /* as the commit found them */
	/* If set, its callback can cancel the wait for the lock. */
	const struct save_progress *progress;
};

/* Formats the plan's headers, and opens the directory. commit_end() follows, also on failure. */
int commit_begin(struct commit *c, const char *path, enum save_path_kind kind, bool durable,
		 struct save_plan *plan);
/* Returns the shard's descriptor, or a negative errno. The first call creates the file. */
int commit_open_shard(struct commit *c, size_t shard);
/* Marks the shard as completely written. */
int commit_shard_written(struct commit *c, size_t shard);
int commit_finish(struct commit *c);
/* Removes whatever has not been committed. */
void commit_end(struct commit *c);

/* Refuses a URL. */
int commit_check_path(const char *path);

#endif /* SAVE_COMMIT_H */
