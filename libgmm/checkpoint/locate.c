// SPDX-License-Identifier: MIT
/*
 * Finds the checkpoint in a directory. Links are followed but not resolved, as a hub cache needs.
 */
#include <dirent.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "checkpoint/index.h"
#include "io/path.h"

/* As in "model-00001-of-00002.safetensors". */
static bool is_shard_name(const char *name)
{
	const char *of = strstr(name, "-of-");

	return of && of > name && strchr("0123456789", of[-1]) && of[4] &&
	       strchr("0123456789", of[4]);
}

struct candidates {
	char usual[NAME_MAX + 1], suffix[NAME_MAX + 1];
	bool has_usual;
	size_t count;
	char first[NAME_MAX + 1], second[NAME_MAX + 1];
	char shard[NAME_MAX + 1]; /* not counted, since a killed save can leave some */
};

static void consider(struct candidates *c, const char *name)
{
	/* Skip hidden files, such as the "._model.safetensors" that macOS adds. */
	if (*name == '.' || !path_has_suffix(name, c->suffix))
		return;
	if (!path_has_suffix(name, INDEX_SUFFIX) && is_shard_name(name)) {
		snprintf(c->shard, sizeof(c->shard), "%s", name);
		return;
	}
	c->has_usual |= !strcmp(name, c->usual);
	snprintf(c->count++ ? c->second : c->first, sizeof(c->first), "%s", name);
}

/* Returns 1 and no name if the directory has nothing in this format. */
static int choose_in_format(const char *dir, const struct format_ops *format,
			    char name[NAME_MAX + 1])
{
	struct candidates files = {}, indexes = {}, *c;
	DIR *listing = opendir(dir);
	struct dirent *entry;
	int ret = 0;

	if (!listing)
		return fail_errno("list the directory");
	snprintf(files.usual, sizeof(files.usual), "%s", format->default_name);
	snprintf(files.suffix, sizeof(files.suffix), "%s", format->suffix);
	snprintf(indexes.usual, sizeof(indexes.usual), "%s" INDEX_SUFFIX, format->default_name);
	snprintf(indexes.suffix, sizeof(indexes.suffix), "%s" INDEX_SUFFIX, format->suffix);
	while ((entry = readdir(listing))) {
		consider(&files, entry->d_name);
		consider(&indexes, entry->d_name);
	}
	if (files.has_usual && indexes.count)
		ret = index_find_over_single(dirfd(listing), name);
	closedir(listing);
	if (ret)
		return ret < 0 ? ret : 0;

	c = files.has_usual || !indexes.count ? &files : &indexes;
	if (!c->count && *c->shard)
		return fail(-ENOENT, "it has shards such as \"%s\" but no index; download %s too",
			    c->shard, indexes.usual);
	if (!c->count)
		return 1;
	if (!c->has_usual && c->count > 1)
		return fail(-EINVAL,
			    "it has several checkpoints, such as \"%s\" and \"%s\"; name one",
			    c->first, c->second);
	snprintf(name, NAME_MAX + 1, "%s", c->has_usual ? c->usual : c->first);
	return 0;
}

static int choose(const char *dir, char name[NAME_MAX + 1])
{
	int ret = 1;

	for (size_t i = 0; ret > 0 && checkpoint_formats[i]; i++)
		ret = choose_in_format(dir, checkpoint_formats[i], name);
	return ret;
}

/* Finds the main branch of a model in the Hugging Face cache. Returns 1 if there is none. */
static int find_snapshot(const char *dir, char snapshot[NAME_MAX + 1])
{
	char *path = path_join(dir, "refs/main"), commit[65];
	FILE *file = path ? fopen(path, "re") : NULL;
	bool found = file && fscanf(file, " %64[0-9a-zA-Z]", commit) == 1;
	int ret = !file && errno == ENOMEM ? no_memory() : !found;

	if (found)
		snprintf(snapshot, NAME_MAX + 1, "snapshots/%s", commit);
	if (file)
		fclose(file);
	free(path);
	return ret;
}

static bool has(const char *dir, const char *name)
{
	char *path = path_join(dir, name);
	bool exists = path && !access(path, F_OK);

	free(path);
	return exists;
}

static int fail_empty(const char *dir)
{
	if (has(dir, "pytorch_model.bin") || has(dir, "pytorch_model.bin" INDEX_SUFFIX))
		return fail(-ENOENT,
			    "the directory has only weights that torch.save wrote; convert "
			    "them to safetensors");
	if (has(dir, "snapshots"))
		return fail(-ENOENT,
			    "the cache has no main branch here; name a directory in snapshots/");
	return fail(-ENOENT, "the directory has no safetensors file and no index of any");
}

int checkpoint_locate(const char *path, char **out)
{
	char name[NAME_MAX + 1], *snapshot = NULL;
	struct stat st;
	int ret;

	if (stat(path, &st) || !S_ISDIR(st.st_mode)) {
		*out = strdup(path);
		return *out ? 0 : no_memory();
	}

	ret = choose(path, name);
	if (ret > 0 && !(ret = find_snapshot(path, name))) {
		path = snapshot = path_join(path, name);
		ret = snapshot ? choose(path, name) : no_memory();
	}
	if (ret > 0)
		ret = fail_empty(path);
	if (!ret) {
		*out = path_join(path, name);
		ret = *out ? 0 : no_memory();
	}
	free(snapshot);
	return ret;
}
