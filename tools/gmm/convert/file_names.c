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

static bool parse_single_name(const char *name, const char *extension, struct naming *naming)
{
	const char *dot = strchr(name, '.'), *end = strrchr(name, '.');

	if (!ends_with(name, extension) || !fnmatch("*[0-9]-of-[0-9]*", name, 0))
		return false;
	set_naming(naming, name, dot, dot, end);
	if (!has_known_stem(naming) &&
	    (strcmp(naming->stem, TORCH_STEM) != 0 || !strcmp(extension, EXTENSION)))
		set_naming(naming, name, end, end, end);
	return true;
}

static bool parse_index_name(const char *name, const char *extension, struct naming *naming)
{
	char text[32];
	const int length = snprintf(text, sizeof(text), "%s.index.", extension) - 1;
	const char *mark = strstr(name, text);

	if (!mark || !ends_with(name, ".json"))
		return false;
	set_naming(naming, name, mark, mark + length, strrchr(name, '.'));
	return true;
}

bool parse_weights_name(const char *name, const char *extension, struct naming *naming)
{
	struct naming found;

	if (*name == '.' || !(parse_single_name(name, extension, &found) ||
			      parse_index_name(name, extension, &found)))
		return false;
	if (strcmp(extension, EXTENSION) != 0) {
		if (!strcmp(found.stem, TORCH_STEM))
			memcpy(found.stem, DEFAULT_STEM, sizeof(DEFAULT_STEM));
		else if (!has_known_stem(&found) || !strcmp(found.stem, DEFAULT_STEM))
			return false;
	}
	*naming = found;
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

bool is_torch_file(const char *path)
{
	FILE *file = is_file(path) ? fopen(path, "re") : NULL;
	char start[9] = "";
	bool whole = file && fread(start, sizeof(start), 1, file);

	if (file)
		fclose(file);
	return whole && start[8] != '{' && (!memcmp(start, "PK\3\4", 4) || *start == '\x80');
}

bool is_url_of_dir(const char *url)
{
	static const char *const endings[] = { EXTENSION, ".json", TORCH_EXTENSION,
					       ".pt",	  ".pth",  ".ckpt" };

	for (size_t i = 0; i < ARRAY_SIZE(endings); i++)
		if (ends_with(shown(url), endings[i]))
			return false;
	return is_url(url);
}

bool is_pipeline(const char *path)
{
	return !fnmatch("model_index*.json", basename(path), 0);
}

/* Whether @w's tensors are in other files than @path. */
static bool is_index(const struct weights *w, const char *path)
{
	struct gmm_entry entry = { .size = sizeof(entry) };

	return !is_url(path) && !w->distributed && !is_pipeline(path) &&
	       !gmm_checkpoint_entry(w->source, 0, &entry) && !same_file(path, entry.file);
}

int naming_detect(struct weights *w, const char *path)
{
	char name[NAME_MAX + 1];

	/* A URL's query is no part of its name. */
	snprintf(name, sizeof(name), "%s",
		 basename(strndupa(path, is_url(path) ? strcspn(path, "?") : strlen(path))));
	w->distributed = !strcmp(name, MANIFEST_NAME);
	if (is_index(w, path) && make_path(w->index, "%s", path))
		return EXIT_FAILURE;
	/* If a shard has the default name, loaders look for that name and not the index's. */
	for_each_entry(w->source, i, entry)
		if (*w->index && !strcmp(basename(entry.file), DEFAULT_NAME))
			return EXIT_SUCCESS;
	if (!w->distributed && !parse_weights_name(name, EXTENSION, &w->naming))
		parse_weights_name(name, TORCH_EXTENSION, &w->naming);
	return EXIT_SUCCESS;
}
