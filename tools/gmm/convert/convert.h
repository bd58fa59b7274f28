/* SPDX-License-Identifier: MIT */
/*
 * gmm convert first finds and checks everything, then writes all files unnamed or under temporary
 * names, and only then replaces anything.
 */
#ifndef GMM_CONVERT_H
#define GMM_CONVERT_H

#include "cli.h"

#define EXTENSION ".safetensors"
#define TORCH_EXTENSION ".bin"
#define DEFAULT_STEM "model"
#define TORCH_STEM "pytorch_model"
#define DIFFUSERS_STEM "diffusion_pytorch_model"
#define ADAPTER_STEM "adapter_model"
#define CONFIG_NAME "config.json"
#define PIPELINE_INDEXES "*model_index.json"
#define MANIFEST_NAME "manifest" EXTENSION
#define DEFAULT_NAME DEFAULT_STEM EXTENSION
#define DEFAULT_INDEX DEFAULT_NAME ".index.json"

/* Room for a file name that is built from parts of other names. */
#define LONG_NAME_MAX (2 * NAME_MAX + 64)

/* Loaders find weights by STEM[.VARIANT].safetensors or STEM.safetensors.index[.VARIANT].json. */
struct naming {
	char stem[NAME_MAX + 1];
	char variant[NAME_MAX + 1]; /* with its dot, or empty */
};

struct planned_entry {
	struct gmm_entry entry; /* in the source */
	size_t index; /* there */
	size_t base; /* the entry of the plan that has its data */
	bool kept; /* --keep exempts it from the cast */
};

/* What is written for one checkpoint. It points into the source. */
struct plan {
	struct gmm_writer_entry *entries;
	struct planned_entry *origins; /* one for each entry */
	size_t count;
	const char **metadata;
	json_t *index; /* the keys of the source's index that a new one lacks, or NULL */
	char *index_text; /* @index as text */
	json_t *index_strings; /* owns the part of @metadata that comes from @index */
	uint64_t bytes_in, bytes_out;
	uint32_t save_flags;
	bool needs_shards; /* it is too large for one shard */
	bool new_config_dtype; /* the configuration should name the new dtype */
};

/* One checkpoint that is converted. */
struct weights {
	struct weights *next;
	struct gmm_checkpoint *source;
	char subdir[PATH_MAX]; /* relative to the model's root; empty, or ends with a slash */
	char index[PATH_MAX]; /* the path of the source's local index, or empty */
	struct naming naming;
	bool distributed; /* its ranks' files are beside it */
	bool main; /* SRC itself opens as this checkpoint */

	struct plan plan;
	char target[PATH_MAX]; /* the path that the writer gets */
	uint64_t shard_size;
	bool staged; /* @target is temporary, since the writer's files must be renamed */
	struct gmm_writer *writer;
};

/* Everything that SRC refers to. @dirs and @files hold paths relative to @root. */
struct model {
	char root[PATH_MAX];
	bool with_other_files; /* the other files in @root are part of the model */
	struct weights *weights;
	json_t *dirs, *files;
};

/* The temporary directory in DST, and what else a failed conversion removes. */
struct stage {
	const char *dst;
	char path[PATH_MAX];
	int lock;
	size_t names; /* temporary names used so far */
	json_t *new_dirs; /* the paths of the directories that were created */
	json_t *renames; /* pairs of paths, in the order of their renames */
};

/* file_names.c */
const char *single_name(const struct naming *naming, char name[LONG_NAME_MAX]);
const char *index_name(const struct naming *naming, char name[LONG_NAME_MAX]);
/*
 * Returns false, and leaves @naming unchanged, unless @name is that of an index or an unsharded
 * file with @extension. For torch.save's, @naming is that of the safetensors that replace them.
 */
bool parse_weights_name(const char *name, const char *extension, struct naming *naming);
bool has_known_stem(const struct naming *naming);
bool has_default_naming(const struct naming *naming);
/* Whether a file is these weights in any format, and so would be stale beside new ones. */
bool is_same_weights(const struct naming *naming, const char *name);
/* Whether a local file starts like one of torch.save. */
bool is_torch_file(const char *path);
/* Whether a URL names a directory, judging by its end. */
bool is_url_of_dir(const char *url);
/* Whether @path, from gmm_checkpoint_locate(), stands for a whole diffusers pipeline. */
bool is_pipeline(const char *path);
/* Sets @w->naming, @w->index and @w->distributed from @path, the file that it was opened by. */
int naming_detect(struct weights *w, const char *path);

/* find_model.c: @model starts zeroed, and must be released even after a failure. */
int model_open(struct model *model, const struct args *args, bool to_dir);
void model_release(struct model *model);

/* plan_entries.c */
const char *metadata_value(const struct gmm_checkpoint *checkpoint, const char *wanted);
/* Returns what follows --key and a dot in @name, or NULL. Without --key it returns @name. */
const char *name_under_key(const struct args *args, const char *name);
/* Whether a pattern of --keep matches a tensor's name. */
bool name_matches(const char *pattern, const char *name);
int plan_entries(struct weights *w, const struct args *args);

/* plan.c: @w->plan starts zeroed, and must be released even after a failure. */
int plan_make(struct weights *w, const struct model *model, const struct args *args);
void plan_release(struct plan *plan);

/* destination.c */
bool destination_is_dir(const struct args *args);
int destination_choose(struct weights *w, const struct model *model, const struct args *args);

/* index.c */
/* Reads an index, without its list of tensors and their total size. */
int index_read_extras(const char *path, json_t **out);
/* Stages the renames that give @w's files their final names. Its writer has committed. */
int index_finish(const struct weights *w, struct stage *stage);

/* config.c */
/* Returns PyTorch's name for a dtype that models can be instantiated in, or NULL. */
const char *torch_name(uint32_t dtype);
/* Whether @w's config.json has @key, at any depth, with a value whose first byte is @start. */
bool config_has_key(const struct model *model, const struct weights *w, const char *key,
		    char start);
/* Whether @name is the config.json of some weights, and all of those have changed dtype. */
bool config_needs_dtype(const struct model *model, const char *name);
bool config_copy_with_dtype(FILE *in, FILE *out, const char *dtype);

/* copy_files.c: stages the files that accompany the weights, and adds their names to @copied. */
int copy_model_files(const struct model *model, struct stage *stage, uint32_t dtype,
		     json_t *copied);

/* staging.c: the caller must call stage_end() even if stage_begin() fails. */
int stage_begin(struct stage *stage, const char *dst, const json_t *dirs);
/* Sets @path to an unused path in the temporary directory. */
int stage_path(struct stage *stage, char path[PATH_MAX]);
int stage_add(struct stage *stage, const char *from, const char *to);
int stage_commit(struct stage *stage);
void stage_end(struct stage *stage, bool failed);

#endif /* GMM_CONVERT_H */
