// SPDX-License-Identifier: MIT
/*
 * Finds the files of a model: the checkpoints to convert and the other files to copy. A diffusers
 * pipeline or a sentence-transformers model has checkpoints in subdirectories too.
 */
#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <sys/stat.h>

#include "convert.h"

#define KEY_MAX (NAME_MAX + 64)

struct walk {
	struct model *model;
	struct weights **tail;
	const char *dst, *variant;
	json_t *sources; /* the set of the checkpoints' files, keyed by file_key() */
};

/* A directory that is being walked. */
struct walk_level {
	const struct walk_level *parent;
	char subdir[PATH_MAX]; /* like weights.subdir */
	char path[PATH_MAX];
	struct weights **first; /* its checkpoints are the list's tail, from here */
	json_t *unwanted; /* the names of its weights that --variant leaves out */
};

/* Not the file's own inode, which equal files share in the Hugging Face cache. */
static const char *file_key(const char *path, char key[KEY_MAX])
{
	struct stat st = {};
	char dir[PATH_MAX];

	stat(dir_of(path, dir), &st);
	snprintf(key, KEY_MAX, "%llx:%llx/%.*s", (unsigned long long)st.st_dev,
		 (unsigned long long)st.st_ino, NAME_MAX, basename(path));
	return key;
}

static int note_source(struct walk *walk, const char *path)
{
	char key[KEY_MAX];

	if (json_object_set_new_nocheck(walk->sources, file_key(path, key), json_true()))
		return out_of_memory();
	return EXIT_SUCCESS;
}

static bool is_source(const struct walk *walk, const char *path)
{
	char key[KEY_MAX];

	return json_object_get(walk->sources, file_key(path, key));
}

/*
 * Adds the checkpoint whose file is @path, in the subdirectory @subdir. Takes ownership of @source.
 */
static int add_weights(struct walk *walk, struct gmm_checkpoint *source, const char *path,
		       const char *subdir)
{
	struct weights *w = or_exit(calloc(1, sizeof(*w)));
	const char *last = NULL;

	w->source = source;
	w->naming = (struct naming){ DEFAULT_STEM };
	snprintf(w->subdir, sizeof(w->subdir), "%s", subdir);
	*walk->tail = w;
	walk->tail = &w->next;
	for_each_entry(source, i, entry) {
		if (entry.file != last && note_source(walk, entry.file))
			return EXIT_FAILURE;
		last = entry.file;
	}
	return naming_detect(w, path) || (*w->index && note_source(walk, w->index));
}

static bool is_converted(const struct walk_level *level, const char *name)
{
	for (const struct weights *w = *level->first; w; w = w->next)
		if (is_same_weights(&w->naming, name))
			return true;
	return false;
}

static bool parse_known_name(const char *name, struct naming *naming)
{
	return (parse_weights_name(name, EXTENSION, naming) ||
		parse_weights_name(name, TORCH_EXTENSION, naming)) &&
	       has_known_stem(naming);
}

/* As in diffusers, a part that lacks the variant falls back on its usual weights. */
static bool is_wanted(const struct walk *walk, const struct walk_level *level,
		      const struct naming *naming)
{
	char located[PATH_MAX];

	if (!walk->variant)
		return true;
	if (*naming->variant)
		return !strcmp(naming->variant + 1, walk->variant);
	return gmm_checkpoint_locate(level->path, walk->variant, located, sizeof(located)) ==
	       -ENOENT;
}

static bool is_unwanted(const struct walk_level *level, const char *name)
{
	struct naming naming;
	json_t *weights;
	size_t i;

	json_array_foreach(level->unwanted, i, weights)
		if (parse_known_name(json_string_value(weights), &naming) &&
		    is_same_weights(&naming, name))
			return true;
	return false;
}

/* Given a file and an index, diffusers takes the index; transformers and gmm take the file. */
static int visit_weights(struct walk *walk, const struct walk_level *level, const char *name,
			 const char *extension)
{
	char path[PATH_MAX], other[LONG_NAME_MAX], found[NAME_MAX + 1];
	struct gmm_checkpoint *source;
	struct naming naming;

	if (!parse_weights_name(name, extension, &naming) || !has_known_stem(&naming) ||
	    is_converted(level, name))
		return EXIT_SUCCESS;
	if (!is_wanted(walk, level, &naming))
		return append_path(level->unwanted, name);
	if (!strcmp(naming.stem, DIFFUSERS_STEM))
		index_name(&naming, other);
	else
		single_name(&naming, other);
	if (make_path(path, "%s/%s", level->path,
		      find_in(level->path, other, found) ? found : name))
		return EXIT_FAILURE;
	if (is_source(walk, path) || (ends_with(path, TORCH_EXTENSION) && !is_torch_file(path)))
		return EXIT_SUCCESS;
	if (!strcmp(basename(path), DEFAULT_NAME) &&
	    gmm_checkpoint_locate(level->path, NULL, path, sizeof(path)))
		return report_failure();
	if (gmm_checkpoint_open(path, &source))
		return report_failure();
	return add_weights(walk, source, path, level->subdir);
}

static bool is_rank_file(const struct walk_level *level, const char *name)
{
	return *level->first && (*level->first)->distributed &&
	       (!fnmatch("tensors-*" EXTENSION, name, 0) ||
		!fnmatch("values-*" EXTENSION, name, 0) || !strcmp(name, MANIFEST_NAME));
}

static int visit_file(struct walk *walk, const struct walk_level *level, const char *name)
{
	char path[PATH_MAX], subdir[PATH_MAX];

	if (make_path(path, "%s/%s", level->path, name) ||
	    make_path(subdir, "%s%s", level->subdir, name))
		return EXIT_FAILURE;
	if (is_dir(path) || is_source(walk, path) || is_rank_file(level, name) ||
	    is_unwanted(level, name))
		return EXIT_SUCCESS;
	if (!is_file(path))
		complain("%s is not a regular file, and is left out", path);
	else if (is_converted(level, name))
		complain("%s is another copy of the old weights, and is left out", path);
	else
		return append_path(walk->model->files, subdir);
	return EXIT_SUCCESS;
}

static int walk_dir(struct walk *walk, struct walk_level *level);

/* NOLINTNEXTLINE(misc-no-recursion): the length of a path bounds it */
static int visit_dir(struct walk *walk, const struct walk_level *parent, const char *name)
{
	struct walk_level level = { parent, .first = walk->tail };

	if (make_path(level.path, "%s/%s", parent->path, name) ||
	    make_path(level.subdir, "%s%s/", parent->subdir, name))
		return EXIT_FAILURE;
	if (!is_dir(level.path) || same_file(level.path, walk->dst))
		return EXIT_SUCCESS;
	for (; parent; parent = parent->parent)
		if (same_file(level.path, parent->path))
			return complain(
				"%s: this link leads to a directory that contains it; remove it",
				level.path);
	if (append_path(walk->model->dirs, level.subdir))
		return EXIT_FAILURE;
	return walk_dir(walk, &level);
}

/* Hidden files belong to tools such as git, except that of a PyTorch distributed checkpoint. */
static int belongs_to_model(const struct dirent *file)
{
	return *file->d_name != '.' || !strcmp(file->d_name, ".metadata");
}

/* NOLINTNEXTLINE(misc-no-recursion): as above */
static int walk_dir(struct walk *walk, struct walk_level *level)
{
	struct dirent **files;
	int count = scandir(level->path, &files, belongs_to_model, alphasort);
	int status = EXIT_SUCCESS;

	if (count < 0)
		return complain("%s: cannot list it: %m", level->path);
	level->unwanted = or_exit(json_array());
	for (int i = 0; i < count && !status; i++)
		status = visit_weights(walk, level, files[i]->d_name, EXTENSION);
	for (int i = 0; i < count && !status; i++)
		status = visit_weights(walk, level, files[i]->d_name, TORCH_EXTENSION);
	for (int i = 0; i < count && !status; i++)
		status = visit_file(walk, level, files[i]->d_name);
	for (int i = 0; i < count; i++) {
		if (!status)
			status = visit_dir(walk, level, files[i]->d_name);
		free(files[i]);
	}
	free(files);
	json_decref(level->unwanted);
	return status;
}

/* In the Hugging Face cache the root is a snapshot, not @src itself. */
static int find_root(struct model *model, const char *src)
{
	char path[PATH_MAX], commit[NAME_MAX + 1];
	FILE *ref;
	bool cached;

	if (is_url(src))
		return EXIT_SUCCESS;
	if (!is_dir(src))
		return make_path(model->root, "%s", dir_of(src, path));
	if (make_path(path, "%s/refs/main", src))
		return EXIT_FAILURE;
	ref = find_in(src, "*" EXTENSION "*", NULL) ? NULL : fopen(path, "re");
	cached = ref && fscanf(ref, " %64[0-9a-zA-Z]", commit) == 1;
	if (ref)
		fclose(ref);
	return cached ? make_path(model->root, "%s/snapshots/%s", src, commit) :
			make_path(model->root, "%s", src);
}

/* Such a directory may have only parts, or several variants. */
static bool holds_model(const char *root)
{
	static const char *const marks[] = {
		PIPELINE_INDEXES,
		"modules.json",
		DEFAULT_STEM ".*safetensors*",
		DIFFUSERS_STEM ".*safetensors*",
		ADAPTER_STEM EXTENSION,
		"*" TORCH_STEM ".*bin*",
	};

	for (size_t i = 0; i < ARRAY_SIZE(marks); i++)
		if (find_in(root, marks[i], NULL))
			return true;
	return false;
}

static int open_main(struct walk *walk, const struct args *args, bool to_dir)
{
	const char *src = args->operands[0];
	struct model *model = walk->model;
	struct gmm_checkpoint *source;
	char located[LOCATION_MAX], dir[PATH_MAX];
	int ret = gmm_checkpoint_locate(src, args->variant, located, sizeof(located));
	bool only_parts;

	if (!ret && is_dir(src) && make_path(model->root, "%s", dir_of(located, dir)))
		return EXIT_FAILURE;
	model->with_other_files = to_dir && is_dir(src);
	only_parts = model->with_other_files && !args->key &&
		     (ret ? (ret == -ENOENT || ret == -EINVAL) && !args->variant &&
				      holds_model(model->root) :
			    is_pipeline(located));
	if (only_parts && !args->variant)
		return EXIT_SUCCESS;
	if (ret || gmm_checkpoint_open(located, &source))
		return report_failure();
	/* Opening has shown that each component has the variant, or usual weights. */
	if (only_parts) {
		gmm_checkpoint_close(source);
		return EXIT_SUCCESS;
	}
	model->with_other_files &= !is_pipeline(located);
	if (add_weights(walk, source, located, ""))
		return EXIT_FAILURE;
	if (to_dir && is_url(src))
		complain(
			"only the weights are converted from a URL; copy the configuration and the tokenizer yourself");
	model->weights->main = true;
	if (to_dir && *model->weights->index && find_in(model->root, "*" CONFIG_NAME, NULL))
		model->with_other_files = true;
	return EXIT_SUCCESS;
}

int model_open(struct model *model, const struct args *args, bool to_dir)
{
	struct walk walk = { model, &model->weights, args->operands[1], args->variant,
			     json_object() };
	struct walk_level top = { .first = &model->weights };
	int status;

	model->dirs = json_array();
	model->files = json_array();
	status = walk.sources && model->dirs && model->files ? find_root(model, args->operands[0]) :
							       out_of_memory();
	if (!status)
		status = open_main(&walk, args, to_dir);
	memcpy(top.path, model->root, sizeof(top.path));
	if (!status && model->with_other_files)
		status = walk_dir(&walk, &top);
	if (!status && !model->weights)
		status = complain("%s: none of its parts has such weights", args->operands[0]);
	json_decref(walk.sources);
	return status;
}

void model_release(struct model *model)
{
	while (model->weights) {
		struct weights *w = model->weights;

		model->weights = w->next;
		plan_release(&w->plan);
		gmm_checkpoint_close(w->source);
		free(w);
	}
	json_decref(model->dirs);
	json_decref(model->files);
}
