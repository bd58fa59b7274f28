// SPDX-License-Identifier: MIT
/* The names by which transformers, diffusers and peft find weights in a directory. */
#include <fnmatch.h>

#include "convert.h"

#define INDEX_MARK EXTENSION ".index"

const char *single_name(const struct naming *naming, char name[LONG_NAME_MAX])
{
	snprintf(name, LONG_NAME_MAX, "%s%s" EXTENSION, naming->stem, naming->variant);
	return name;
}

const char *index_name(const struct naming *naming, char name[LONG_NAME_MAX])
{
	snprintf(name, LONG_NAME_MAX, "%s" INDEX_MARK "%s.json", naming->stem, naming->variant);
	return name;
}

bool has_known_stem(const struct naming *naming)
{
	return !strcmp(naming->stem, DEFAULT_STEM) || !strcmp(naming->stem, DIFFUSERS_STEM) ||
	       !strcmp(naming->stem, ADAPTER_STEM);
}

bool has_default_naming(const struct naming *naming)
{
	return !strcmp(naming->stem, DEFAULT_STEM) && !*naming->variant;
}

static void set_naming(struct naming *naming, const char *stem, const char *stem_end,
		       const char *variant, const char *variant_end)
{
	snprintf(naming->stem, sizeof(naming->stem), "%.*s", (int)(stem_end - stem), stem);
	snprintf(naming->variant, sizeof(naming->variant), "%.*s", (int)(variant_end - variant),
		 variant);
}

bool parse_single_name(const char *name, struct naming *naming)
{
	const char *dot = strchr(name, '.'), *end = strrchr(name, '.');

	if (fnmatch("*" EXTENSION, name, FNM_PERIOD) != 0 || !fnmatch("*[0-9]-of-[0-9]*", name, 0))
		return false;
	set_naming(naming, name, dot, dot, end);
	if (!has_known_stem(naming))
		set_naming(naming, name, end, end, end);
	return true;
}

bool parse_index_name(const char *name, struct naming *naming)
{
	const char *mark = strstr(name, INDEX_MARK ".");

	if (!mark || *name == '.' || !ends_with(name, ".json"))
		return false;
	set_naming(naming, name, mark, mark + strlen(INDEX_MARK), strrchr(name, '.'));
	return true;
}

static bool matches_after(const char *name, const char *stem, const char *variant,
			  const char *pattern)
{
	if (strncmp(name, stem, strlen(stem)) != 0)
		return false;
	name += strlen(stem);
	return !strncmp(name, variant, strlen(variant)) &&
	       !fnmatch(pattern, name + strlen(variant), 0);
}

/* Excludes a Trainer's "pytorch_model_fsdp.bin", which it needs to resume. */
static bool is_other_format(const struct naming *naming, const char *name)
{
	static const char *const exports[] = {
		"tf_model.h5*",
		"tf_model-*.h5",
		"flax_model.msgpack*",
		"flax_model-*.msgpack",
		"rust_model.ot",
		"model.onnx*",
		"*.tflite",
		"*.gguf",
	};
	const bool is_default = !strcmp(naming->stem, DEFAULT_STEM);
	const char *stem = is_default ? "pytorch_model" : naming->stem;

	for (size_t i = 0; has_default_naming(naming) && i < ARRAY_SIZE(exports); i++)
		if (!fnmatch(exports[i], name, 0))
			return true;
	return matches_after(name, stem, naming->variant, ".bin") ||
	       matches_after(name, stem, naming->variant, "-*-of-*[0-9].bin") ||
	       (matches_after(name, stem, ".bin.index", "*.json") &&
		matches_after(name + strlen(stem), ".bin.index", naming->variant, ".json"));
}

bool is_same_weights(const struct naming *naming, const char *name)
{
	char own[LONG_NAME_MAX];

	return !strcmp(name, single_name(naming, own)) || !strcmp(name, index_name(naming, own)) ||
	       matches_after(name, naming->stem, naming->variant,
			     "-*-of-[0-9][0-9][0-9][0-9][0-9]" EXTENSION) ||
	       is_other_format(naming, name);
}

/* Returns the path of the only file that has tensors, or NULL. */
static const char *only_file(const struct gmm_checkpoint *source)
{
	const char *file = NULL;

	for_each_entry(source, i, entry) {
		if (file && strcmp(entry.file, file) != 0)
			return NULL;
		file = entry.file;
	}
	return file;
}

/* Sets @index to the index by which the library opens @dir, if it uses one. */
static int find_index(const char *dir, const char *file, char index[PATH_MAX])
{
	char name[NAME_MAX + 1];

	if (file && !strcmp(basename(file), DEFAULT_NAME))
		return EXIT_SUCCESS;
	if (!find_in(dir, DEFAULT_INDEX, name) && !find_in(dir, "*" EXTENSION ".index.json", name))
		return EXIT_SUCCESS;
	return make_path(index, "%s/%s", dir, name);
}

int naming_detect(struct weights *w, const char *path)
{
	struct gmm_entry entry = { .size = sizeof(entry) };
	const char *file = only_file(w->source);
	int status = EXIT_SUCCESS;

	if (is_dir(path))
		status = find_index(path, file, w->index);
	else if (!gmm_checkpoint_entry(w->source, 0, &entry) && !same_file(path, entry.file))
		status = make_path(w->index, "%s", path);
	if (!*w->index)
		parse_single_name(basename(file ? file : path), &w->naming);
	if (status || !*w->index)
		return status;
	/* If a shard has the default name, loaders look for that name and not the index's. */
	for (size_t i = 0; !gmm_checkpoint_entry(w->source, i, &entry); i++)
		if (!strcmp(basename(entry.file), DEFAULT_NAME))
			return EXIT_SUCCESS;
	parse_index_name(basename(w->index), &w->naming);
	return EXIT_SUCCESS;
}
