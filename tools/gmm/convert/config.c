// SPDX-License-Identifier: MIT
/*
 * Searches a model's config.json, and changes the dtype that it tells loaders to use. The file is
 * handled as text: Python writes numbers such as Infinity, which jansson rejects, and everything
 * but the dtype must stay as it is.
 */
#include <regex.h>

#include "convert.h"

const char *torch_name(uint32_t dtype)
{
	static const char *const names[] = { [GMM_F64] = "float64",
					     [GMM_F32] = "float32",
					     [GMM_F16] = "float16",
					     [GMM_BF16] = "bfloat16" };

	/* No model is instantiated in 8 bits. */
	return dtype < ARRAY_SIZE(names) ? names[dtype] : NULL;
}

bool config_has_key(const struct model *model, const struct weights *w, const char *key, char start)
{
	char path[PATH_MAX], *text = NULL;
	size_t room = 0, length = strlen(key);
	bool found = false;
	FILE *file;

	if (make_path(path, "%s/%s" CONFIG_NAME, model->root, w->subdir) || !is_file(path))
		return false;
	file = fopen(path, "re");
	if (!file)
		return false;
	if (getdelim(&text, &room, '\0', file) > 0) {
		for (const char *at = text; !found && (at = strchr(at, '"')); at++) {
			char first;

			found = !strncmp(at + 1, key, length) && at[1 + length] == '"' &&
				sscanf(at + 2 + length, " : %c", &first) == 1 && first == start;
		}
	}
	free(text);
	fclose(file);
	return found;
}

bool config_copy_with_dtype(FILE *in, FILE *out, const char *dtype)
{
	char *text = NULL;
	regmatch_t match[3];
	regex_t pattern;
	size_t room = 0;
	ssize_t length;

	if (regcomp(&pattern, "\"(torch_)?dtype\"[[:space:]]*:[[:space:]]*\"(b?float[0-9]+)\"",
		    REG_EXTENDED))
		return false;
	while ((length = getdelim(&text, &room, '\0', in)) > 0) {
		const char *at = text;

		for (; !regexec(&pattern, at, ARRAY_SIZE(match), match, 0); at += match[2].rm_eo)
			fprintf(out, "%.*s%s", (int)match[2].rm_so, at, dtype);
		fwrite(at, 1, text + length - at, out);
	}
	free(text);
	regfree(&pattern);
	return feof(in) && !ferror(out);
}

bool config_needs_dtype(const struct model *model, const char *name)
{
	size_t length = basename(name) - name;
	bool needs = false;

	if (strcmp(name + length, CONFIG_NAME) != 0)
		return false;
	for (const struct weights *w = model->weights; w; w = w->next) {
		if (strlen(w->subdir) != length || strncmp(w->subdir, name, length) != 0)
			continue;
		if (!w->plan.new_config_dtype)
			return false;
		needs = true;
	}
	return needs;
}
