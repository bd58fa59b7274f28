/* SPDX-License-Identifier: MIT */
/* The steps that all the ways to save share. */
#ifndef SAVE_SAVE_H
#define SAVE_SAVE_H

#include "save/commit.h"

struct save {
	struct gmm *gmm;
	struct gmm_save_opts opts;
	struct save_plan plan;
	struct job *job; /* holds the inputs, unless they are the library's own */
	bool background; /* as in struct save_sink */
	struct save_progress progress;
	uint32_t caveats;
	struct commit commit;
};

/* Reads the options. save_release() may follow this and every later step, failed or not. */
int save_init(struct save *save, struct gmm *gmm, const struct gmm_save_opts *opts);
/* Holds @tensors, and makes the plan. Their array must outlive plan_format_headers(). */
int save_gather(struct save *save, const struct gmm_list *tensors);
/* Writes and commits the plan's inputs. */
int save_write(struct save *save, const char *path, enum save_path_kind kind);
void save_release(struct save *save);

/* Begins the commit, for a caller that writes the files itself. */
int save_begin(struct save *save, const char *path, enum save_path_kind kind);
struct save_sink save_sink(struct save *save, int fd);
/* Writes a header, once the shard's data has been hashed. The last shard must come last. */
int save_write_header(struct save *save, struct shard_plan *shard, int fd);

static inline enum save_path_kind save_path_kind(const struct save *save)
{
	return save->opts.shard_size ? SAVE_TO_DIR : SAVE_TO_EITHER;
}

/* Ends a public call: adds @path to an error, or returns the caveats to the caller. */
int save_report(const struct save *save, const char *path, int err);

/*
 * Waits for the asynchronous saves that may write to @path. Then returns, once, the error of any
 * that has failed with no thread waiting for it.
 */
int save_wait_for_async(struct gmm *gmm, const char *path);

#endif /* SAVE_SAVE_H */
