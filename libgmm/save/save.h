/* SPDX-License-Identifier: MIT */
/* What all the ways to save have in common. */
#ifndef SAVE_SAVE_H
#define SAVE_SAVE_H

#include "save/commit.h"

struct save {
	struct gmm *gmm;
	struct gmm_save_opts opts;
	struct plan plan;
	struct job *job; /* holds the inputs, unless they are the library's own */
	bool background; /* as in struct sink */
	struct tally tally;
	uint32_t caveats;
	struct replacement files;
};

/* save_release() may follow any of these, failed or not. */
int save_init(struct save *save, struct gmm *gmm, const struct gmm_save_opts *opts);
/* Holds @tensors, and makes the plan. Their array must last until that is composed. */
int save_gather(struct save *save, const struct gmm_list *tensors);
/* Writes and commits the plan's inputs. */
int save_write(struct save *save, const char *path, enum target target);
void save_release(struct save *save);

/* For a caller that writes the files itself. */
int save_begin(struct save *save, const char *path, enum target target);
struct sink save_sink(struct save *save, int fd);
/* As for compose_finish(), the shard's data has been hashed, and the last shard comes last. */
int save_write_header(struct save *save, struct shard_plan *shard, int fd);

static inline enum target save_target(const struct save *save)
{
	return save->opts.shard_size ? TARGET_FOLDER : TARGET_EITHER;
}

/* The last step of a public call: names @path in a failure, or hands the caveats over. */
int save_report(const struct save *save, const char *path, int err);

/*
 * Waits for the asynchronous saves that may write where @path is. Then returns, once, the error of
 * any that has failed and that nobody is waiting for.
 */
int await_saves(struct gmm *gmm, const char *path);

#endif /* SAVE_SAVE_H */
