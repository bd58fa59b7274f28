// SPDX-License-Identifier: MIT
/* A model's folder has more than weights: its configuration, its tokenizer, its licence. */
#include <regex.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "convert.h"

const char *torch_name(uint32_t dtype)
{
	switch (dtype) {
	case GMM_F64:
		return "float64";
	case GMM_F32:
		return "float32";
	case GMM_F16:
		return "float16";
	case GMM_BF16:
		return "bfloat16";
	default:
		return NULL; /* no model is built in 8 bits */
	}
}

/* Like copy_config(), this takes the file as text. */
bool config_has_key(const struct model *model, const struct weights *w, const char *key, char start)
{
	char path[PATH_MAX], *text = NULL;
	size_t room = 0, length = strlen(key);
	bool found = false;
	FILE *file;

	if (make_path(path, "%s/%s" CONFIG_NAME, model->root, w->folder) || !is_file(path))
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

static bool copy_bytes(FILE *in, FILE *out)
{
	char buf[1 << 16];

	while (!feof(in) && !ferror(in) && !ferror(out) && !caught_signal())
		fwrite(buf, 1, fread(buf, 1, sizeof(buf), in), out);
	return !ferror(in) && !ferror(out);
}

/*
 * The configuration says in which dtype to load the model. It is edited as text:
 * Python writes numbers such as Infinity that are not JSON, and all else should stay
 * as it is.
 */
static bool copy_config(FILE *in, FILE *out, const char *dtype)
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

static int copy_file(const char *from, const char *to, const char *dtype, struct stage *stage)
{
	char temporary[PATH_MAX];
	int status = stage_path(stage, temporary);
	FILE *in, *out;
	struct stat old;

	if (status)
		return status;
	in = fopen(from, "re");
	if (!in)
		return complain("%s: cannot open it: %m", from);
	out = fopen(temporary, "wxe");
	if (!out) {
		status = complain("%s: cannot create it: %m", temporary);
		goto close_in;
	}
	/* Some mounts have no modes to set. */
	if (!stat(to, &old))
		fchmod(fileno(out), old.st_mode & ACCESSPERMS);
	if (!(dtype ? copy_config(in, out, dtype) : copy_bytes(in, out)) || fflush(out) ||
	    fsync(fileno(out)))
		status = complain("cannot copy %s to %s: %m", from, to);
	fclose(out);
close_in:
	fclose(in);
	return status ? status : stage_add(stage, temporary, to);
}

/* Whether @name is the configuration of weights, all of which agree. */
static bool needs_new_dtype(const struct model *model, const char *name)
{
	size_t length = last_name(name) - name;
	bool needs = false;

	if (strcmp(name + length, CONFIG_NAME) != 0)
		return false;
	for (const struct weights *w = model->weights; w; w = w->next) {
		if (strlen(w->folder) != length || strncmp(w->folder, name, length) != 0)
			continue;
		if (!w->plan.retypes)
			return false;
		needs = true;
	}
	return needs;
}

int copy_model_files(const struct model *model, struct stage *stage, uint32_t dtype, json_t *copied)
{
	char source[PATH_MAX], target[PATH_MAX];
	json_t *file;
	size_t i;

	json_array_foreach(model->files, i, file) {
		const char *name = json_string_value(file);
		const char *edit = needs_new_dtype(model, name) ? torch_name(dtype) : NULL;

		if (caught_signal())
			break;
		if (make_path(source, "%s/%s", model->root, name) ||
		    make_path(target, "%s/%s", stage->dst, name))
			return EXIT_FAILURE;
		if (!edit && same_file(source, target))
			continue;
		if (copy_file(source, target, edit, stage))
			return EXIT_FAILURE;
		if (json_array_append_new(copied, path_json(name)))
			return out_of_memory();
	}
	return EXIT_SUCCESS;
}
