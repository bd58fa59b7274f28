// SPDX-License-Identifier: MIT
/* The names by which transformers, diffusers and peft find weights in a folder. */
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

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
	return !strcmp(naming->stem, USUAL_STEM) || !strcmp(naming->stem, DIFFUSERS_STEM) ||
	       !strcmp(naming->stem, ADAPTER_STEM);
}

bool has_usual_naming(const struct naming *naming)
{
	return !strcmp(naming->stem, USUAL_STEM) && !*naming->variant;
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

/* A Trainer's "pytorch_model_fsdp.bin", which it needs to resume, is not among them. */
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
	const bool usual = !strcmp(naming->stem, USUAL_STEM);
	const char *stem = usual ? "pytorch_model" : naming->stem;

	for (size_t i = 0; has_usual_naming(naming) && i < ARRAY_SIZE(exports); i++)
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
