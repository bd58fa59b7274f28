// SPDX-License-Identifier: MIT
/* Where a conversion writes. It must not leave old weights where a loader would prefer them. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "convert.h"

bool target_is_folder(const struct args *args)
{
	const char *src = args->operands[0], *dst = args->operands[1];

	return is_folder(dst) || args->shard_size || ends_with(dst, "/") ||
	       (is_folder(src) && !ends_with(dst, EXTENSION));
}

static int check_file(const char *dst, const struct weights *w)
{
	struct gmm_entry entry = { .size = sizeof(entry) };
	const char *last = NULL;

	for (size_t i = 0; *w->index && !gmm_checkpoint_entry(w->source, i, &entry); i++) {
		if (entry.file != last && same_file(entry.file, dst))
			return complain("%s: this is one of the source's shards; name another file",
					dst);
		last = entry.file;
	}
	return EXIT_SUCCESS;
}

/*
 * Only transformers and diffusers read an index. They need a configuration, so a
 * folder without one is another library's, unless it holds nothing but weights.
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

/* Whether the result has weights of the usual naming beside @w. */
static bool has_usual_beside(const struct weights *w, const struct model *model)
{
	for (const struct weights *other = model->weights; other; other = other->next)
		if (has_usual_naming(&other->naming) && !strcmp(other->folder, w->folder))
			return true;
	return false;
}

static bool has_file(const char *folder, const char *name)
{
	char path[PATH_MAX];

	return !make_path(path, "%s/%s", folder, name) && !access(path, F_OK);
}

static int fail_beside(const char *folder)
{
	return complain(
		"%s: the old weights would stay beside the new ones, which get other names; name another folder",
		folder);
}

/* The library replaces weights of the usual naming in one step, and of the others only a file. */
static int check_folder(const struct weights *w, const struct model *model, const char *folder,
			bool renamed)
{
	char single[LONG_NAME_MAX], index[LONG_NAME_MAX], from[PATH_MAX];
	bool in_place;

	if (make_path(from, "%s/%s", model->root, w->folder))
		return EXIT_FAILURE;
	in_place = same_file(from, folder);
	if (has_usual_naming(&w->naming))
		return in_place && renamed ? fail_beside(folder) : EXIT_SUCCESS;

	single_name(&w->naming, single);
	if (has_file(folder, index_name(&w->naming, index)) ||
	    (w->shard_size && has_file(folder, single)))
		return fail_beside(folder);
	if (!in_place && model->whole && !has_usual_beside(w, model) &&
	    (has_file(folder, USUAL_NAME) || find_in(folder, "*" EXTENSION ".index.json", NULL)))
		return complain("%s: the weights there would hide %s; name another folder", folder,
				single);
	return EXIT_SUCCESS;
}

/* Whether the source has a name that a save to its folder does not remove. */
static bool is_renamed(const struct weights *w)
{
	struct gmm_entry entry = { .size = sizeof(entry) };

	if (*w->index)
		return strcmp(last_name(w->index), USUAL_INDEX) != 0;
	return !gmm_checkpoint_entry(w->source, 0, &entry) &&
	       strcmp(last_name(entry.file), USUAL_NAME) != 0;
}

static int choose_in_folder(struct weights *w, const struct model *model, const struct args *args)
{
	char folder[PATH_MAX], name[LONG_NAME_MAX];
	bool shardable;

	/* A file that was named itself is no library's model, so its shards get the usual names. */
	if (args->shard_size && !is_folder(args->operands[0]) && !*w->index &&
	    !has_known_stem(&w->naming))
		w->naming = (struct naming){ USUAL_STEM };
	shardable = may_have_shards(w, model);
	w->shard_size = shardable ? args->shard_size : 0;
	w->staged = w->shard_size && !has_usual_naming(&w->naming);

	if (make_path(folder, "%s%s%s", args->operands[1], *w->folder ? "/" : "", w->folder) ||
	    check_folder(w, model, folder, is_renamed(w)))
		return EXIT_FAILURE;
	single_name(&w->naming, name);
	if (w->main && w->plan.splits && !shardable)
		return complain(
			"%s: the library that loads it reads no shards; leave out --shard-size, or name another size",
			name);
	if (has_usual_naming(&w->naming))
		return make_path(w->target, "%s", folder);
	return make_path(w->target, "%s/%s", folder, name);
}

int target_choose(struct weights *w, const struct model *model, const struct args *args)
{
	const char *dst = args->operands[1];

	if (!target_is_folder(args))
		return check_file(dst, w) ? EXIT_FAILURE : make_path(w->target, "%s", dst);
	if (find_in(dst, "snapshots", NULL) &&
	    (find_in(dst, "refs", NULL) || find_in(dst, "blobs", NULL)))
		return complain("%s: this folder belongs to the Hugging Face cache; name another",
				dst);
	return choose_in_folder(w, model, args);
}
