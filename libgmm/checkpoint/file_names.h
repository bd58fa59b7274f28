/* SPDX-License-Identifier: MIT */
/*
 * The names that transformers, diffusers and peft give to weights: STEM[.VARIANT].SUFFIX for one
 * file, and STEM.SUFFIX.index[.VARIANT].json for an index.
 */
#ifndef CHECKPOINT_FILE_NAMES_H
#define CHECKPOINT_FILE_NAMES_H

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>

/* Of gmm's distributed checkpoint, of PyTorch's, and of a diffusers pipeline. */
#define MANIFEST_NAME "manifest.safetensors"
#define PYTORCH_METADATA_NAME ".metadata"
#define PIPELINE_STEM "model_index"

struct weights_name {
	int rank; /* in a directory the lowest wins */
	bool is_usual; /* a library would look for it */
	bool is_shard; /* as in "model-00001-of-00002.safetensors"; it needs an index */
	char variant[NAME_MAX + 1]; /* empty unless its stem is a usual one */
};

/* Returns false unless @name may be weights. With @variant, only those of that variant may be. */
bool file_names_parse(const char *name, const char *variant, struct weights_name *out);
/* Makes the @index-th usual name, in the order of priority. Returns false past the last. */
bool file_names_usual(size_t index, const char *variant, char name[NAME_MAX + 1]);
int file_names_check_variant(const char *variant);

#endif /* CHECKPOINT_FILE_NAMES_H */
