// SPDX-License-Identifier: MIT
/* Reads the source's index, and renames the writer's files from transformers' default names. */
#include "convert.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

static int read_index(const char *path, json_t **out)
{
	char start[sizeof(BYTE_ORDER_MARK)] = "";
	FILE *file = fopen(path, "re");
	json_error_t error;

	if (!file)
		return complain("%s: cannot open it: %m", path);
	if (!fgets(start, sizeof(start), file) || strcmp(start, BYTE_ORDER_MARK) != 0)
		fseek(file, 0, SEEK_SET);
	*out = json_loadf(file, 0, &error);
	fclose(file);
	return *out ? EXIT_SUCCESS : complain("%s: cannot read it: %s", path, error.text);
}

int index_read_extras(const char *path, json_t **out)
{
	if (read_index(path, out))
		return EXIT_FAILURE;
	json_object_del(*out, "weight_map");
	json_object_del(json_object_get(*out, "metadata"), "total_size");
	return EXIT_SUCCESS;
}

static int stage_file(const struct weights *w, struct stage *stage, const char *old,
		      const char *name)
{
	char from[PATH_MAX], to[PATH_MAX];

	return make_path(from, "%s/%s", w->target, old) ||
	       make_path(to, "%s/%s%s", stage->dst, w->subdir, name) || stage_add(stage, from, to);
}

static int rename_shards(const struct weights *w, struct stage *stage, json_t *map)
{
	json_t *seen = json_object(), *file;
	int status = seen ? EXIT_SUCCESS : out_of_memory();
	char name[PATH_MAX];
	const char *tensor;

	json_object_foreach(map, tensor, file) {
		const char *old = json_string_value(file);

		if (!status)
			status = make_path(name, "%s%s%s", w->naming.stem, w->naming.variant,
					   old + strlen(DEFAULT_STEM));
		if (!status && !json_object_get(seen, old))
			status = stage_file(w, stage, old, name);
		if (!status &&
		    (json_object_set_new(seen, old, json_true()) || json_string_set(file, name)))
			status = complain("%s: an index cannot hold this name", name);
	}
	json_decref(seen);
	return status;
}

static bool print_index(FILE *to, void *index)
{
	return !json_dumpf(index, to, JSON_INDENT(2)) && fputc('\n', to) != EOF;
}

/* The new index gets the mode of @old, the index that the writer made. */
static int stage_index(const struct weights *w, struct stage *stage, json_t *index, const char *old)
{
	char temporary[PATH_MAX], to[PATH_MAX], name[LONG_NAME_MAX];

	return stage_path(stage, temporary) ||
	       make_path(to, "%s/%s%s", stage->dst, w->subdir, index_name(&w->naming, name)) ||
	       write_temporary(temporary, old, print_index, index) ||
	       stage_add(stage, temporary, to);
}

int index_finish(const struct weights *w, struct stage *stage)
{
	char path[PATH_MAX], name[LONG_NAME_MAX];
	json_t *index = NULL;
	int status;

	if (!w->staged)
		return EXIT_SUCCESS;
	if (make_path(path, "%s/" DEFAULT_INDEX, w->target))
		return EXIT_FAILURE;
	if (!is_file(path))
		return stage_file(w, stage, DEFAULT_NAME, single_name(&w->naming, name));

	status = read_index(path, &index) ||
		 rename_shards(w, stage, json_object_get(index, "weight_map")) ||
		 stage_index(w, stage, index, path);
	json_decref(index);
	return status;
}
