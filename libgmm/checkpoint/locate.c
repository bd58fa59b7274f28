// SPDX-License-Identifier: MIT
/* Finds the checkpoint in a folder. Links are followed but never resolved, as a cache's need. */
#include <dirent.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "checkpoint/checkpoint.h"

#define SUFFIX ".safetensors"

static char *path_in(const char *folder, const char *name)
{
	bool slash = *folder && folder[strlen(folder) - 1] == '/';
	char *path;

	return asprintf(&path, "%s%s%s", folder, slash ? "" : "/", name) < 0 ? NULL : path;
}

char *path_beside(const char *path, const char *name)
{
	const char *slash = strrchr(path, '/');
	char *beside;

	return asprintf(&beside, "%.*s%s", slash ? (int)(slash + 1 - path) : 0, path, name) < 0 ?
		       NULL :
		       beside;
}

bool ends_in(const char *name, const char *suffix)
{
	return strlen(name) >= strlen(suffix) &&
	       !strcmp(name + strlen(name) - strlen(suffix), suffix);
}

/* As in "model-00001-of-00002.safetensors". */
static bool is_shard_name(const char *name)
{
	const char *of = strstr(name, "-of-");

	return of && of > name && strchr("0123456789", of[-1]) && of[4] &&
	       strchr("0123456789", of[4]);
}

struct candidates {
	const char *usual, *suffix;
	bool has_usual;
	size_t count;
	char first[NAME_MAX + 1], second[NAME_MAX + 1];
	char shard[NAME_MAX + 1]; /* not counted, since a killed save can leave some */
};

static void consider(struct candidates *c, const char *name)
{
	/* Hidden files are such as "._model.safetensors", which macOS adds. */
	if (*name == '.' || !ends_in(name, c->suffix))
		return;
	if (ends_in(name, SUFFIX) && is_shard_name(name)) {
		snprintf(c->shard, sizeof(c->shard), "%s", name);
		return;
	}
	c->has_usual |= !strcmp(name, c->usual);
	snprintf(c->count++ ? c->second : c->first, sizeof(c->first), "%s", name);
}

/* Returns 1 and no name if the folder has nothing that could be meant. */
static int choose(const char *folder, char name[NAME_MAX + 1])
{
	struct candidates files = { SINGLE_NAME, SUFFIX };
	struct candidates indexes = { SINGLE_NAME INDEX_SUFFIX, SUFFIX INDEX_SUFFIX }, *c;
	DIR *dir = opendir(folder);
	struct dirent *entry;
	int ret = 0;

	if (!dir)
		return fail_errno("list the folder");
	while ((entry = readdir(dir))) {
		consider(&files, entry->d_name);
		consider(&indexes, entry->d_name);
	}
	if (files.has_usual && indexes.count)
		ret = index_find_over_single(dirfd(dir), name);
	closedir(dir);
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

/* The main branch's, if this is a model's folder in the Hugging Face cache. Returns 1 if not. */
static int find_snapshot(const char *folder, char snapshot[NAME_MAX + 1])
{
	char *path = path_in(folder, "refs/main"), commit[65];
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

static bool has(const char *folder, const char *name)
{
	char *path = path_in(folder, name);
	bool exists = path && !access(path, F_OK);

	free(path);
	return exists;
}

static int fail_empty(const char *folder)
{
	if (has(folder, "pytorch_model.bin") || has(folder, "pytorch_model.bin" INDEX_SUFFIX))
		return fail(-ENOENT, "the folder has only weights that torch.save wrote; convert "
				     "them to safetensors");
	if (has(folder, "snapshots"))
		return fail(-ENOENT,
			    "the cache has no main branch here; name a folder in snapshots/");
	return fail(-ENOENT, "the folder has no safetensors file and no index of any");
}

int locate(const char *path, char **out)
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
		path = snapshot = path_in(path, name);
		ret = snapshot ? choose(path, name) : no_memory();
	}
	if (ret > 0)
		ret = fail_empty(path);
	if (!ret) {
		*out = path_in(path, name);
		ret = *out ? 0 : no_memory();
	}
	free(snapshot);
	return ret;
}
