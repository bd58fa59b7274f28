// SPDX-License-Identifier: MIT
/* Copies the files that accompany the weights: the configuration, the tokenizer, the licence. */
#include "convert.h"

struct copy {
	FILE *in;
	const char *dtype; /* the new dtype if the file is a configuration to edit, or NULL */
};

static bool copy_contents(FILE *out, void *arg)
{
	const struct copy *copy = arg;
	char buf[1 << 16];

	if (copy->dtype)
		return config_copy_with_dtype(copy->in, out, copy->dtype);
	while (!feof(copy->in) && !ferror(copy->in) && !ferror(out) && !caught_signal())
		fwrite(buf, 1, fread(buf, 1, sizeof(buf), copy->in), out);
	return !ferror(copy->in) && !ferror(out);
}

static int copy_file(const char *from, const char *to, const char *dtype, struct stage *stage)
{
	struct copy copy = { fopen(from, "re"), dtype };
	char temporary[PATH_MAX];
	int status;

	if (!copy.in)
		return complain("%s: cannot open it: %m", from);
	status = stage_path(stage, temporary) ||
		 write_temporary(temporary, to, copy_contents, &copy);
	if (ferror(copy.in))
		complain("%s: cannot read it", from);
	fclose(copy.in);
	return status ? status : stage_add(stage, temporary, to);
}

int copy_model_files(const struct model *model, struct stage *stage, uint32_t dtype, json_t *copied)
{
	char source[PATH_MAX], target[PATH_MAX];
	json_t *file;
	size_t i;

	json_array_foreach(model->files, i, file) {
		const char *name = json_string_value(file);
		const char *edit = config_needs_dtype(model, name) ? torch_name(dtype) : NULL;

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
