/* SPDX-License-Identifier: MIT */
/*
 * A conversion first finds and checks everything, then writes it all under no name
 * or a temporary one, and only then replaces anything. Each function that returns
 * an int prints its own failure and returns the exit status.
 */
#ifndef GMM_CONVERT_H
#define GMM_CONVERT_H

#include <limits.h>

#include "cli.h"

#define EXTENSION ".safetensors"
#define USUAL_STEM "model"
#define DIFFUSERS_STEM "diffusion_pytorch_model"
#define ADAPTER_STEM "adapter_model"
#define CONFIG_NAME "config.json"
#define PIPELINE_INDEXES "*model_index.json"
#define USUAL_NAME USUAL_STEM EXTENSION
#define USUAL_INDEX USUAL_NAME ".index.json"

/* Room for a file's name that is put together from the parts of others. */
#define LONG_NAME_MAX (2 * NAME_MAX + 64)

/* Loaders find weights by STEM[.VARIANT].safetensors or STEM.safetensors.index[.VARIANT].json. */
struct naming {
	char stem[NAME_MAX + 1];
	char variant[NAME_MAX + 1]; /* with its dot, or empty */
};

/* What is written for one checkpoint. It points into the source, whose indices its entries have. */
struct plan {
	struct gmm_writer_entry *entries;
	size_t count;
	const char **metadata;
	json_t *index; /* what the source's index has that a new one lacks, or NULL */
	char *index_text; /* the same as JSON */
	json_t *index_strings; /* holds the part of @metadata that comes from there */
	bool *kept; /* for each entry: --keep has spared it a cast */
	uint64_t bytes_in, bytes_out;
	uint32_t save_flags;
	bool splits; /* it is too large for one shard */
	bool retypes; /* the configuration should name the new dtype */
};

/* One checkpoint that is converted. */
struct weights {
	struct weights *next;
	struct gmm_checkpoint *source;
	char folder[PATH_MAX]; /* below the model's; empty, or with a slash at its end */
	char index[PATH_MAX]; /* the path of the source's, or empty */
	struct naming naming;
	bool main; /* it is the one that SRC opens as */

	struct plan plan;
	char target[PATH_MAX]; /* for the writer */
	uint64_t shard_size;
	bool staged; /* @target is temporary, since the writer would give other names */
	struct gmm_writer *writer;
};

/* All that SRC stands for. Its lists hold paths below @root. */
struct model {
	char root[PATH_MAX];
	bool whole; /* the files beside the weights belong to it */
	struct weights *weights;
	json_t *folders, *files;
};

/* The temporary folder in DST, and what else a failed conversion removes. */
struct stage {
	const char *dst;
	char path[PATH_MAX];
	int lock;
	size_t names; /* given out so far */
	json_t *made; /* the paths of new folders */
	json_t *moves; /* pairs of paths, in the order of their renames */
};

/* convert_naming.c */
const char *single_name(const struct naming *naming, char name[LONG_NAME_MAX]);
const char *index_name(const struct naming *naming, char name[LONG_NAME_MAX]);
/* These leave @naming alone and return false for a name of another kind. */
bool parse_single_name(const char *name, struct naming *naming);
bool parse_index_name(const char *name, struct naming *naming);
bool has_known_stem(const struct naming *naming);
bool has_usual_naming(const struct naming *naming);
/* Whether a file is these weights in some form, and so would be stale beside new ones. */
bool is_same_weights(const struct naming *naming, const char *name);

/* convert_source.c: @model starts as all zeroes, and is released also after a failure. */
int model_open(struct model *model, const struct args *args, bool to_folder);
void model_release(struct model *model);

/* convert_plan.c: @w's plan starts as all zeroes, and is released also after a failure. */
int plan_make(struct weights *w, const struct model *model, const struct args *args);
void plan_release(struct plan *plan);
/* The rule of --keep. */
bool name_matches(const char *pattern, const char *name);

/* convert_target.c */
bool target_is_folder(const struct args *args);
int target_choose(struct weights *w, const struct model *model, const struct args *args);

/* convert_index.c */
/* Reads all of an index but the list of tensors and their total size. */
int index_read_extras(const char *path, json_t **out);
/* Once @w's writer has committed, stages what gives its files their names. */
int index_finish(const struct weights *w, struct stage *stage);

/* convert_model.c */
/* PyTorch's name for a dtype that models are built in, or NULL. */
const char *torch_name(uint32_t dtype);
/* Whether the config.json beside @w has @key, at any depth, with a value that starts so. */
bool config_has_key(const struct model *model, const struct weights *w, const char *key,
		    char start);
/* Stages the files that go with the weights, and adds their names to @copied. */
int copy_model_files(const struct model *model, struct stage *stage, uint32_t dtype,
		     json_t *copied);

/* convert_stage.c: stage_end() follows stage_begin(), also after a failure. */
int stage_begin(struct stage *stage, const char *dst, const json_t *folders);
/* An unused path in the temporary folder. */
int stage_path(struct stage *stage, char path[PATH_MAX]);
int stage_add(struct stage *stage, const char *from, const char *to);
int stage_commit(struct stage *stage);
void stage_end(struct stage *stage, bool failed);

#endif /* GMM_CONVERT_H */
