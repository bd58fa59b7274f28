/* SPDX-License-Identifier: GPL-2.0 */
/* Helpers for the tests of saving. */
#ifndef SAVED_H
#define SAVED_H

#include "disk.h"
#include "support.h"

#define KIB ((size_t)1 << 10)
#define SAVE_OPTS(...) GMM_OPTS(gmm_save_opts, __VA_ARGS__)

/* As RIG_FIXTURE(), for tests that create directories. */
#define SAVE_FIXTURE(name, opts) RIG_FIXTURE_WITH(name, opts, save_rig_finish)

/* Closes the rig and removes the scratch tree. Returns false if something has leaked. */
bool save_rig_finish(struct rig *rig);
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
/* Saves @model through a gmm_writer, last tensor first. */
int model_write(struct rig *rig, const char *path, const struct model *model,
		const struct gmm_save_opts *opts);
/* Returns the version of the model at @path, 0 for a mixture, or the load's negative errno. */
int version_at(struct rig *rig, const char *path);

/*
 * Returns the names in a directory, hidden ones too, sorted and each followed by a space. The
 * result is valid until the next call.
 */
const char *listing(const char *path);
/* Compares two files, or the files in two directories. */
bool same_contents(const char *a, const char *b);

#endif /* SAVED_H */
