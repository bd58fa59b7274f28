// SPDX-License-Identifier: MIT
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

#include "checkpoint/file_names.h"
#include "core/error.h"
#include "io/path.h"

#define VARIANT_MAX 64
#define NR_STEMS 3

/* Within a format. A lower one hides the others, and two of the same are ambiguous. */
enum name_rank {
	RANK_MAIN_FILE,
	RANK_MAIN_INDEX,
	RANK_INDEX,
	RANK_USUAL_FILE,
	RANK_OTHER,
	NR_RANKS,
};

static const struct {
	const char *suffix, *stems[NR_STEMS];
} formats[] = {
	{ ".safetensors", { "model", "diffusion_pytorch_model", "adapter_model" } },
	{ ".bin", { "pytorch_model", "diffusion_pytorch_model", "adapter_model" } },
	{ ".pt" },
	{ ".pth" },
	{ ".ckpt" },
};

/* What trainers leave beside a model. */
static bool is_training_state(const char *name)
{
	static const char *const patterns[] = { "training_args.bin", "optimizer*", "scheduler*",
						"rng_state*", "scaler.pt" };

	for (size_t i = 0; i < ARRAY_SIZE(patterns); i++)
		if (!fnmatch(patterns[i], name, 0))
			return true;
	return false;
}

/* Returns which of the format's stems starts @name, and moves past it; or returns -1. */
static int skip_stem(size_t format, const char **name)
{
	for (int i = 0; i < NR_STEMS && formats[format].stems[i]; i++) {
		const size_t length = strlen(formats[format].stems[i]);

		if (!strncmp(*name, formats[format].stems[i], length) && (*name)[length] == '.') {
			*name += length;
			return i;
		}
	}
	return -1;
}

/* The variant is whatever lies between @start and @end after a dot. */
static void set_variant(struct weights_name *out, const char *start, const char *end)
{
	if (end > start)
		snprintf(out->variant, sizeof(out->variant), "%.*s", (int)(end - start - 1),
			 start + 1);
}

static bool parse_in_format(size_t format, const char *name, const char *wanted,
			    struct weights_name *out)
{
	const char *suffix = formats[format].suffix, *rest = name, *last_dot = strrchr(name, '.');
	const int stem = skip_stem(format, &rest);
	char index_mark[32];
	const char *index;

	snprintf(index_mark, sizeof(index_mark), "%s.index.", suffix);
	index = path_has_suffix(name, ".json") ? strstr(name, index_mark) : NULL;
	if (!index && !path_has_suffix(name, suffix))
		return false;
	*out = (struct weights_name){ .is_shard = !index && !fnmatch("*[0-9]-of-[0-9]*", name, 0) };
	if (stem >= 0) {
		set_variant(out, rest, index ?: last_dot);
		if (index)
			set_variant(out, index + strlen(index_mark) - 1, last_dot);
	}
	if (wanted && strcmp(out->variant, wanted) != 0)
		return false;

	if (*out->variant && !wanted)
		out->rank = RANK_OTHER;
	else if (!stem)
		out->rank = index ? RANK_MAIN_INDEX : RANK_MAIN_FILE;
	else
		out->rank = index ? RANK_INDEX : stem > 0 ? RANK_USUAL_FILE : RANK_OTHER;
	out->is_usual = out->rank < RANK_OTHER;
	/* All of torch.save's suffixes are one format. */
	out->rank += format ? NR_RANKS : 0;
	return !format || !is_training_state(name);
}

bool file_names_parse(const char *name, const char *variant, struct weights_name *out)
{
	/* Skip hidden files, such as the "._model.safetensors" that macOS adds. */
	for (size_t format = 0; *name != '.' && format < ARRAY_SIZE(formats); format++)
		if (parse_in_format(format, name, variant, out))
			return true;
	return false;
}

bool file_names_usual(size_t index, const char *variant, char name[NAME_MAX + 1])
{
	const size_t format = index / 2 / NR_STEMS, stem = index / 2 % NR_STEMS;
	const char *dot = variant ? "." : "";

	if (!formats[format].stems[stem])
		return false;
	/* As the ranks have it, only the first stem's file comes before its index. */
	if (index % 2 == !stem)
		snprintf(name, NAME_MAX + 1, "%s%s.index%s%s.json", formats[format].stems[stem],
			 formats[format].suffix, dot, variant ?: "");
	else
		snprintf(name, NAME_MAX + 1, "%s%s%s%s", formats[format].stems[stem], dot,
			 variant ?: "", formats[format].suffix);
	return true;
}

int file_names_check_variant(const char *variant)
{
	if (variant && (!*variant || strlen(variant) > VARIANT_MAX || strchr(variant, '/')))
		return fail(
			-EINVAL,
			"a variant is a part of a file's name, such as \"fp16\", and \"%.80s\" is not",
			variant);
	return 0;
}
