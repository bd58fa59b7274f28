// SPDX-License-Identifier: MIT
/* Where a conversion writes. It must not leave old weights beside a new configuration. */
#include <dirent.h>
#include <fnmatch.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "convert.h"

#define SINGLE_NAME "model.safetensors"
#define INDEX_NAME SINGLE_NAME ".index.json"

/* Where the source's weights lie. */
struct origin {
	char folder[PATH_MAX];
	const char *name; /* of its one file; NULL if it has an index */
};

static bool has(const char *folder, const char *pattern)
{
	DIR *dir = opendir(folder);
	struct dirent *entry;
	bool found = false;

	if (!dir)
		return false;
	while (!found && (entry = readdir(dir)))
		found = !fnmatch(pattern, entry->d_name, FNM_PERIOD);
	closedir(dir);
	return found;
}

static bool has_index(const char *folder)
{
	return has(folder, "*.safetensors.index.json");
}

static bool is_in_one_file(const struct gmm_checkpoint *source, const char *file)
{
	struct gmm_entry entry = { .size = sizeof(entry) };

	for (size_t i = 0; !gmm_checkpoint_entry(source, i, &entry); i++)
		if (strcmp(entry.file, file) != 0)
			return false;
	return true;
}

static void find_origin(struct origin *o, const char *src, const struct gmm_checkpoint *source)
{
	struct gmm_entry entry = { .size = sizeof(entry) };
	const char *slash, *name;
	char path[PATH_MAX];
	bool single;

	*o = (struct origin){};
	if (gmm_checkpoint_entry(source, 0, &entry))
		return;
	snprintf(path, sizeof(path), "%s", is_folder(src) ? entry.file : src);
	snprintf(o->folder, sizeof(o->folder), "%s", dirname(path));
	slash = strrchr(entry.file, '/');
	name = slash ? slash + 1 : entry.file;
	if (!is_folder(src))
		single = same_file(src, entry.file);
	else
		single = is_in_one_file(source, entry.file) &&
			 (!strcmp(name, SINGLE_NAME) || !has_index(o->folder));
	o->name = single ? name : NULL;
}

/* Only a name by which a folder opens is kept. A save to the folder gives the usual one. */
static bool keeps_name(const struct args *args, const char *name)
{
	return name && !args->shard_size && strcmp(name, SINGLE_NAME) != 0 &&
	       !fnmatch("*.safetensors", name, FNM_PERIOD) &&
	       fnmatch("*[0-9]-of-[0-9]*", name, 0) != 0;
}

/* Whether a save to the source's own folder removes the source. */
static bool has_usual_name(const char *src, const struct origin *o)
{
	if (o->name)
		return !strcmp(o->name, SINGLE_NAME);
	if (is_folder(src))
		return has(o->folder, INDEX_NAME);
	return !strcmp(src, INDEX_NAME) || ends_with(src, "/" INDEX_NAME);
}

static int check_folder(const char *src, const char *dst, const struct origin *o, bool keeps)
{
	if (has(dst, "snapshots") && (has(dst, "refs") || has(dst, "blobs")))
		return complain("%s: this folder belongs to the Hugging Face cache; name another",
				dst);
	if (same_file(o->folder, dst) || same_file(src, dst)) {
		if (keeps || has_usual_name(src, o))
			return EXIT_SUCCESS;
		return complain(
			"%s: the old weights would stay beside the new ones, which get other names; name another folder",
			dst);
	}
	if (keeps && is_folder(src) && (has(dst, SINGLE_NAME) || has_index(dst)))
		return complain("%s: the weights there would hide %s; name another folder", dst,
				o->name);
	return EXIT_SUCCESS;
}

static int check_file(const char *dst, const struct origin *o, const struct gmm_checkpoint *source)
{
	struct gmm_entry entry = { .size = sizeof(entry) };
	const char *last = NULL;

	for (size_t i = 0; !o->name && !gmm_checkpoint_entry(source, i, &entry); i++) {
		if (entry.file != last && same_file(entry.file, dst))
			return complain("%s: this is one of the source's shards; name another file",
					dst);
		last = entry.file;
	}
	return EXIT_SUCCESS;
}

int target_choose(struct target *target, const struct args *args,
		  const struct gmm_checkpoint *source)
{
	const char *src = args->operands[0], *dst = args->operands[1];
	struct origin origin;

	if (args->shard_size && !is_folder(dst) && !access(dst, F_OK))
		return complain("%s: shards need a folder, and this is a file", dst);
	find_origin(&origin, src, source);
	target->in_folder = is_folder(dst) || args->shard_size || ends_with(dst, "/") ||
			    (is_folder(src) && !ends_with(dst, ".safetensors"));
	target->keeps_name = target->in_folder && keeps_name(args, origin.name);
	if (snprintf(target->path, PATH_MAX, "%s%s%s", dst, target->keeps_name ? "/" : "",
		     target->keeps_name ? origin.name : "") >= PATH_MAX)
		return complain("%s: the path is too long", dst);
	return target->in_folder ? check_folder(src, dst, &origin, target->keeps_name) :
				   check_file(dst, &origin, source);
}
