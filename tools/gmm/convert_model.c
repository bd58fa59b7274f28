// SPDX-License-Identifier: MIT
/* A model's folder has more than weights: its configuration, its tokenizer, its licence. */
#include <dirent.h>
#include <fnmatch.h>
#include <limits.h>
#include <regex.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "convert.h"

#define CONFIG_NAME "config.json"

/* Other weights would be stale beside the new ones, and a loader might prefer them. */
static int goes_with_weights(const struct dirent *file)
{
	static const char *const skipped[] = {
		".*",	  "*.safetensors", "*.index.json", "*model*.bin", "*.pt",
		"*.pth",  "*.ckpt",	   "*.gguf",	   "*.h5",	  "*.msgpack",
		"*.onnx", "*.onnx_data",   "*.ot",	   "*.tflite",
	};

	for (size_t i = 0; i < ARRAY_SIZE(skipped); i++)
		if (!fnmatch(skipped[i], file->d_name, 0))
			return 0;
	return 1;
}

static const char *torch_name(uint32_t dtype)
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

static bool copy_bytes(FILE *in, FILE *out)
{
	char buf[1 << 16];

	while (!feof(in) && !ferror(in) && !ferror(out))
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

/* By rename, so that the file is whole at all times and a link is not written through. */
static int copy_file(const char *from, const char *to, const char *dtype)
{
	char temporary[PATH_MAX + 32];
	FILE *in = fopen(from, "re"), *out;
	int status = EXIT_SUCCESS;
	struct stat old;

	if (!in)
		return complain("%s: cannot open it: %m", from);
	snprintf(temporary, sizeof(temporary), "%s.%d.tmp", to, getpid());
	out = fopen(temporary, "wxe");
	if (!out) {
		status = complain("%s: cannot create it: %m", temporary);
		goto close_in;
	}
	/* Some mounts have no modes to set. */
	if (!stat(to, &old))
		fchmod(fileno(out), old.st_mode & ACCESSPERMS);
	if (!(dtype ? copy_config(in, out, dtype) : copy_bytes(in, out)) || fflush(out) ||
	    fsync(fileno(out)) || rename(temporary, to)) {
		status = complain("cannot copy %s to %s: %m", from, to);
		unlink(temporary);
	}
	fclose(out);
close_in:
	fclose(in);
	return status;
}

static int copy_one(const char *from, const char *to, const char *name, uint32_t dtype,
		    json_t *copied)
{
	const char *edit = strcmp(name, CONFIG_NAME) ? NULL : torch_name(dtype);
	char source[PATH_MAX], target[PATH_MAX];
	struct stat st;

	if (snprintf(source, sizeof(source), "%s/%s", from, name) >= PATH_MAX ||
	    snprintf(target, sizeof(target), "%s/%s", to, name) >= PATH_MAX)
		return complain("%s: the path is too long", name);
	if (same_file(source, to) || (!edit && same_file(source, target)))
		return EXIT_SUCCESS;
	if (stat(source, &st) || !S_ISREG(st.st_mode)) {
		complain("%s is not a regular file, and was not copied", source);
		return EXIT_SUCCESS;
	}
	if (copy_file(source, target, edit))
		return EXIT_FAILURE;
	return json_array_append_new(copied, path_json(name)) ? out_of_memory() : EXIT_SUCCESS;
}

int copy_model_files(const char *from, const char *to, uint32_t dtype, json_t *copied)
{
	struct dirent **files;
	int count = scandir(from, &files, goes_with_weights, alphasort);
	int status = EXIT_SUCCESS;

	if (count < 0)
		return complain("%s: cannot list it: %m", from);
	for (int i = 0; i < count; i++) {
		if (!status)
			status = copy_one(from, to, files[i]->d_name, dtype, copied);
		free(files[i]);
	}
	free(files);
	return status;
}
