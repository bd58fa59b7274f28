/* SPDX-License-Identifier: GPL-2.0 */
/* What the tests of saving share. */
#ifndef SAVED_H
#define SAVED_H

#include "disk.h"
#include "support.h"

#define KIB ((size_t)1 << 10)
#define SAVE_OPTS(...) GMM_OPTS(gmm_save_opts, __VA_ARGS__)

/* As RIG_FIXTURE(), for tests that make folders. */
#define SAVE_FIXTURE(name, opts) RIG_FIXTURE_WITH(name, opts, tidy_up)

/* False if something has leaked. */
bool tidy_up(struct rig *rig);
void remove_tree(const char *path);

/* Tensors "a", "b" and "c", which MODEL_SHARD puts in a shard each. */
#define MODEL_TENSORS 3
#define MODEL_SHARD 1
struct model {
	struct gmm_list list;
	struct gmm_tensor tensors[MODEL_TENSORS];
	struct gmm_writer_entry entries[MODEL_TENSORS];
};

/* @version is positive. */
void model_init(struct rig *rig, struct model *model, int version);
/* Through a writer, last tensor first. */
int model_write(struct rig *rig, const char *path, const struct model *model,
		const struct gmm_save_opts *opts);
/* The version that loads whole, 0 for a mixture, or the load's negative errno. */
int version_at(struct rig *rig, const char *path);

/* The names in a folder, hidden ones too: sorted, each followed by a space. Lasts one call. */
const char *listing(const char *path);
/* Of two files, or of two folders' files. */
bool same_contents(const char *a, const char *b);

#endif /* SAVED_H */
