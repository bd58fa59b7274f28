// SPDX-License-Identifier: MIT
/*
 * Finds what a model consists of: the checkpoints to convert, which in a pipeline
 * or a sentence-transformers model are in subfolders too, and the files to copy.
 */
#include <dirent.h>
#include <errno.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "convert.h"

#define KEY_MAX (NAME_MAX + 64)

struct walk {
	struct model *model;
	struct weights **tail;
	const char *dst;
	json_t *sources; /* the checkpoints' own files, by file_key() */
};

/* A folder that is being walked. */
struct level {
	const struct level *parent;
	char below[PATH_MAX]; /* as in struct weights */
	char path[PATH_MAX];
	struct weights **first; /* its checkpoints are the last ones found, from here on */
};

/* Not the file's own inode: in the Hugging Face cache, equal files are links to one. */
static const char *file_key(const char *path, char key[KEY_MAX])
{
	struct stat st = {};
	char folder[PATH_MAX];

	snprintf(folder, sizeof(folder), "%s", path);
	stat(dirname(folder), &st);
	snprintf(key, KEY_MAX, "%llx:%llx/%.*s", (unsigned long long)st.st_dev,
		 (unsigned long long)st.st_ino, NAME_MAX, last_name(path));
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

/* Takes ownership of @source. */
static struct weights *add_weights(struct walk *walk, struct gmm_checkpoint *source)
{
	struct gmm_entry entry = { .size = sizeof(entry) };
	struct weights *w = calloc(1, sizeof(*w));
	const char *last = NULL;

	if (!w) {
		gmm_checkpoint_close(source);
		out_of_memory();
		return NULL;
	}
	w->source = source;
	w->naming = (struct naming){ USUAL_STEM };
	*walk->tail = w;
	walk->tail = &w->next;
	for (size_t i = 0; !gmm_checkpoint_entry(source, i, &entry); last = entry.file, i++)
		if (entry.file != last && note_source(walk, entry.file))
			return NULL;
	return w;
}

/* The path of the only file with tensors, or NULL. */
static const char *only_file(const struct gmm_checkpoint *source)
{
	struct gmm_entry entry = { .size = sizeof(entry) };
	const char *file = NULL;

	for (size_t i = 0; !gmm_checkpoint_entry(source, i, &entry); file = entry.file, i++)
		if (file && strcmp(entry.file, file) != 0)
			return NULL;
	return file;
}

/* The index that the folder opens by, if it opens by one. */
static int find_index(const char *folder, const char *file, char index[PATH_MAX])
{
	char name[NAME_MAX + 1];

	if (file && !strcmp(last_name(file), USUAL_NAME))
		return EXIT_SUCCESS;
	if (!find_in(folder, USUAL_INDEX, name) &&
	    !find_in(folder, "*" EXTENSION ".index.json", name))
		return EXIT_SUCCESS;
	return make_path(index, "%s/%s", folder, name);
}

/* @path is a file, an index or a folder. */
static int name_weights(struct walk *walk, struct weights *w, const char *path)
{
	struct gmm_entry entry = { .size = sizeof(entry) };
	const char *file = only_file(w->source);
	int status = EXIT_SUCCESS;

	if (is_folder(path))
		status = find_index(path, file, w->index);
	else if (!gmm_checkpoint_entry(w->source, 0, &entry) && !same_file(path, entry.file))
		status = make_path(w->index, "%s", path);
	if (status)
		return status;
	if (!*w->index) {
		parse_single_name(last_name(file ? file : path), &w->naming);
		return EXIT_SUCCESS;
	}
	/* Where that is one of the shards, it is the name that loaders look for. */
	for (size_t i = 0; !gmm_checkpoint_entry(w->source, i, &entry); i++)
		if (!strcmp(last_name(entry.file), USUAL_NAME))
			return note_source(walk, w->index);
	parse_index_name(last_name(w->index), &w->naming);
	return note_source(walk, w->index);
}

static bool is_converted(const struct level *level, const char *name)
{
	for (const struct weights *w = *level->first; w; w = w->next)
		if (is_same_weights(&w->naming, name))
			return true;
	return false;
}

/* Of a file and an index, diffusers takes the index, and transformers the file as gmm does. */
static int consider_weights(struct walk *walk, const struct level *level, const char *name)
{
	char path[PATH_MAX], other[LONG_NAME_MAX], found[NAME_MAX + 1];
	struct gmm_checkpoint *source;
	struct naming naming;
	struct weights *w;

	if (!(parse_single_name(name, &naming) || parse_index_name(name, &naming)) ||
	    !has_known_stem(&naming) || is_converted(level, name))
		return EXIT_SUCCESS;
	if (!strcmp(naming.stem, DIFFUSERS_STEM))
		index_name(&naming, other);
	else
		single_name(&naming, other);
	if (make_path(path, "%s/%s", level->path,
		      find_in(level->path, other, found) ? found : name))
		return EXIT_FAILURE;
	if (is_source(walk, path))
		return EXIT_SUCCESS;
	if (!strcmp(last_name(path), USUAL_NAME) && make_path(path, "%s", level->path))
		return EXIT_FAILURE;
	if (gmm_checkpoint_open(path, &source))
		return report_failure();
	w = add_weights(walk, source);
	if (!w)
		return EXIT_FAILURE;
	memcpy(w->folder, level->below, sizeof(w->folder));
	return name_weights(walk, w, path);
}

static int consider_file(struct walk *walk, const struct level *level, const char *name)
{
	char path[PATH_MAX], below[PATH_MAX];

	if (make_path(path, "%s/%s", level->path, name) ||
	    make_path(below, "%s%s", level->below, name))
		return EXIT_FAILURE;
	if (is_folder(path) || is_source(walk, path))
		return EXIT_SUCCESS;
	if (!is_file(path))
		complain("%s is not a regular file, and is left out", path);
	else if (is_converted(level, name))
		complain("%s is another copy of the old weights, and is left out", path);
	else
		return append_path(walk->model->files, below);
	return EXIT_SUCCESS;
}

static int walk_folder(struct walk *walk, const struct level *level);

/* NOLINTNEXTLINE(misc-no-recursion): the length of a path bounds it */
static int consider_folder(struct walk *walk, const struct level *parent, const char *name)
{
	struct level level = { parent, .first = walk->tail };

	if (make_path(level.path, "%s/%s", parent->path, name) ||
	    make_path(level.below, "%s%s/", parent->below, name))
		return EXIT_FAILURE;
	if (!is_folder(level.path) || same_file(level.path, walk->dst))
		return EXIT_SUCCESS;
	for (; parent; parent = parent->parent)
		if (same_file(level.path, parent->path))
			return complain("%s: this link leads to a folder that it is in; remove it",
					level.path);
	if (append_path(walk->model->folders, level.below))
		return EXIT_FAILURE;
	return walk_folder(walk, &level);
}

/* Hidden files belong to tools such as git, but for that of PyTorch's distributed checkpoints. */
static int is_models_own(const struct dirent *file)
{
	return *file->d_name != '.' || !strcmp(file->d_name, ".metadata");
}

/* NOLINTNEXTLINE(misc-no-recursion): as above */
static int walk_folder(struct walk *walk, const struct level *level)
{
	struct dirent **files;
	int count = scandir(level->path, &files, is_models_own, alphasort);
	int status = EXIT_SUCCESS;

	if (count < 0)
		return complain("%s: cannot list it: %m", level->path);
	for (int i = 0; i < count && !status; i++)
		status = consider_weights(walk, level, files[i]->d_name);
	for (int i = 0; i < count && !status; i++)
		status = consider_file(walk, level, files[i]->d_name);
	for (int i = 0; i < count; i++) {
		if (!status)
			status = consider_folder(walk, level, files[i]->d_name);
		free(files[i]);
	}
	free(files);
	return status;
}

/* In the Hugging Face cache that is the main branch's snapshot, and not the folder named. */
static int find_root(struct model *model, const char *src)
{
	char path[PATH_MAX], commit[65];
	FILE *ref;
	bool cached;

	if (!is_folder(src)) {
		snprintf(path, sizeof(path), "%s", src);
		return make_path(model->root, "%s", dirname(path));
	}
	if (make_path(path, "%s/refs/main", src))
		return EXIT_FAILURE;
	ref = find_in(src, "*" EXTENSION "*", NULL) ? NULL : fopen(path, "re");
	cached = ref && fscanf(ref, " %64[0-9a-zA-Z]", commit) == 1;
	if (ref)
		fclose(ref);
	return cached ? make_path(model->root, "%s/snapshots/%s", src, commit) :
			make_path(model->root, "%s", src);
}

/* A pipeline's folder has no checkpoint of its own, and one with variants has several. */
static bool holds_model(const char *root)
{
	static const char *const marks[] = {
		PIPELINE_INDEXES,
		"modules.json",
		USUAL_STEM ".*safetensors*",
		DIFFUSERS_STEM ".*safetensors*",
		ADAPTER_STEM EXTENSION,
	};

	for (size_t i = 0; i < ARRAY_SIZE(marks); i++)
		if (find_in(root, marks[i], NULL))
			return true;
	return false;
}

static int open_main(struct walk *walk, const char *src, bool to_folder)
{
	struct model *model = walk->model;
	struct gmm_checkpoint *source;
	int ret = gmm_checkpoint_open(src, &source);

	model->whole = to_folder && is_folder(src);
	if ((ret == -ENOENT || ret == -EINVAL) && model->whole && holds_model(model->root))
		return EXIT_SUCCESS;
	if (ret)
		return report_failure();
	if (!add_weights(walk, source) ||
	    name_weights(walk, model->weights, is_folder(src) ? model->root : src))
		return EXIT_FAILURE;
	model->weights->main = true;
	if (to_folder && *model->weights->index && find_in(model->root, "*" CONFIG_NAME, NULL))
		model->whole = true;
	return EXIT_SUCCESS;
}

int model_open(struct model *model, const struct args *args, bool to_folder)
{
	struct walk walk = { model, &model->weights, args->operands[1], json_object() };
	struct level top = { .first = &model->weights };
	int status;

	model->folders = json_array();
	model->files = json_array();
	status = walk.sources && model->folders && model->files ?
			 find_root(model, args->operands[0]) :
			 out_of_memory();
	if (!status)
		status = open_main(&walk, args->operands[0], to_folder);
	memcpy(top.path, model->root, sizeof(top.path));
	if (!status && model->whole)
		status = walk_folder(&walk, &top);
	if (!status && !model->weights)
		status = complain("%s: none of its parts has weights in safetensors files",
				  args->operands[0]);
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
	json_decref(model->folders);
	json_decref(model->files);
}
