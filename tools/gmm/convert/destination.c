// SPDX-License-Identifier: MIT
/* Chooses where a conversion writes. It must not leave old weights that a loader would prefer. */
#include <unistd.h>

#include "convert.h"

bool destination_is_dir(const struct args *args)
{
	const char *src = args->operands[0], *dst = args->operands[1];

	return is_dir(dst) || args->shard_size || ends_with(dst, "/") ||
	       ((is_dir(src) || is_url_of_dir(src)) && !ends_with(dst, EXTENSION));
}

static int check_not_a_shard(const char *dst, const struct weights *w)
{
	const char *last = NULL;

	for_each_entry(w->source, i, entry) {
		if (entry.file != last && same_file(entry.file, dst))
			return complain("%s: this is one of the source's shards; name another file",
					dst);
		last = entry.file;
	}
	return EXIT_SUCCESS;
}

/*
 * Only transformers and diffusers read an index. They need a configuration, so a directory without
 * one belongs to another library, unless it holds nothing but weights.
 */
static bool may_have_shards(const struct weights *w, const struct model *model)
{
	if (!strcmp(w->naming.stem, ADAPTER_STEM))
		return false;
	if (*w->index || !strcmp(w->naming.stem, DIFFUSERS_STEM))
		return true;
	if (!has_known_stem(&w->naming))
		return !json_array_size(model->files);
	if (w->main)
		return !config_has_key(model, w, "pretrained_cfg", '{'); /* timm's */
	return config_has_key(model, w, "model_type", '"');
}

/* Whether the result has weights with the default names in @w's directory. */
static bool has_default_beside(const struct weights *w, const struct model *model)
{
	for (const struct weights *other = model->weights; other; other = other->next)
		if (has_default_naming(&other->naming) && !strcmp(other->subdir, w->subdir))
			return true;
	return false;
}

static bool has_file(const char *dir, const char *name)
{
	char path[PATH_MAX];

	return !make_path(path, "%s/%s", dir, name) && !access(path, F_OK);
}

static int fail_stale_weights(const char *dir)
{
	return complain(
		"%s: the old weights would stay beside the new ones, which get other names; name another directory",
		dir);
}

/* The library replaces default-named weights in one step. Of others it replaces only one file. */
static int check_no_stale_weights(const struct weights *w, const struct model *model,
				  const char *dir, bool renamed)
{
	char single[LONG_NAME_MAX], index[LONG_NAME_MAX], from[PATH_MAX];
	bool in_place;

	if (make_path(from, "%s/%s", model->root, w->subdir))
		return EXIT_FAILURE;
	in_place = same_file(from, dir);
	if (has_default_naming(&w->naming))
		return in_place && renamed ? fail_stale_weights(dir) : EXIT_SUCCESS;

	single_name(&w->naming, single);
	if (has_file(dir, index_name(&w->naming, index)) ||
	    (w->shard_size && has_file(dir, single)))
		return fail_stale_weights(dir);
	if (!in_place && model->with_other_files && !has_default_beside(w, model) &&
	    (has_file(dir, DEFAULT_NAME) || find_in(dir, "*" EXTENSION ".index.json", NULL)))
		return complain("%s: the weights there would hide %s; name another directory", dir,
				single);
	return EXIT_SUCCESS;
}

/*
 * Whether the source has a name that a save to its directory does not remove. Loaders prefer
 * safetensors to what torch.save wrote, so that may stay.
 */
static bool is_renamed(const struct weights *w)
{
	struct gmm_entry entry = { .size = sizeof(entry) };

	if (gmm_checkpoint_entry(w->source, 0, &entry) || is_torch_file(entry.file))
		return false;
	if (*w->index)
		return strcmp(basename(w->index), DEFAULT_INDEX) != 0;
	return strcmp(basename(entry.file), DEFAULT_NAME) != 0;
}

static int choose_in_dir(struct weights *w, const struct model *model, const struct args *args)
{
	char dir[PATH_MAX], name[LONG_NAME_MAX];
	bool shardable;

	/* A file that is given directly is no library's model, so its shards get default names. */
	if (args->shard_size && !is_dir(args->operands[0]) && !*w->index &&
	    !has_known_stem(&w->naming))
		w->naming = (struct naming){ DEFAULT_STEM };
	shardable = may_have_shards(w, model);
	w->shard_size = shardable ? args->shard_size : 0;
	w->staged = w->shard_size && !has_default_naming(&w->naming);

	if (make_path(dir, "%s%s%s", args->operands[1], *w->subdir ? "/" : "", w->subdir) ||
	    check_no_stale_weights(w, model, dir, is_renamed(w)))
		return EXIT_FAILURE;
	single_name(&w->naming, name);
	if (w->main && w->plan.needs_shards && !shardable)
		return complain(
			"%s: the library that loads it reads no shards; leave out --shard-size, or name another size",
			name);
	if (has_default_naming(&w->naming))
		return make_path(w->target, "%s", dir);
	return make_path(w->target, "%s/%s", dir, name);
}

int destination_choose(struct weights *w, const struct model *model, const struct args *args)
{
	const char *dst = args->operands[1];

	if (same_file(args->operands[0], dst) && is_torch_file(dst))
		return complain(
			"%s: safetensors cannot hold all that torch.save can; name another file",
			dst);
	if (!destination_is_dir(args))
		return *w->index && check_not_a_shard(dst, w) ? EXIT_FAILURE :
								make_path(w->target, "%s", dst);
	if (find_in(dst, "snapshots", NULL) &&
	    (find_in(dst, "refs", NULL) || find_in(dst, "blobs", NULL)))
		return complain(
			"%s: this directory belongs to the Hugging Face cache; name another", dst);
	return choose_in_dir(w, model, args);
}
