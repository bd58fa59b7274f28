// SPDX-License-Identifier: MIT
/*
 * Finds the checkpoint in a directory. Links are followed but not resolved, as a hub cache needs.
 */
#include <dirent.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "checkpoint/file_names.h"
#include "checkpoint/index.h"
#include "checkpoint/remote.h"
#include "io/path.h"

#define NO_RANK INT_MAX

struct candidates {
	int rank;
	char best[NAME_MAX + 1], rival[NAME_MAX + 1]; /* both of @rank */
	bool is_usual, has_variants, has_rank_files;
	char shard[NAME_MAX + 1]; /* not a candidate, since a killed save can leave some */
};

static void consider(struct candidates *c, const char *name, const char *variant)
{
	struct weights_name parsed;

	c->has_rank_files |= !fnmatch("tensors-*.safetensors", name, 0);
	if (!file_names_parse(name, variant, &parsed))
		return;
	if (parsed.is_shard) {
		snprintf(c->shard, sizeof(c->shard), "%s", name);
		return;
	}
	c->has_variants |= *parsed.variant && !variant;
	if (parsed.rank < c->rank) {
		c->rank = parsed.rank;
		c->is_usual = parsed.is_usual;
		snprintf(c->best, sizeof(c->best), "%s", name);
		*c->rival = '\0';
	} else if (parsed.rank == c->rank) {
		snprintf(c->rival, sizeof(c->rival), "%s", name);
	}
}

static bool has(int dir_fd, const char *name)
{
	return !faccessat(dir_fd, name, F_OK, 0);
}

/* Chooses what stands for a whole directory. Returns 1 if there is nothing of the kind. */
static int choose_description(int dir_fd, const struct candidates *c, const char *variant,
			      char name[NAME_MAX + 1])
{
	const bool has_manifest = !variant && has(dir_fd, MANIFEST_NAME);

	if ((has_manifest || c->rank == NO_RANK) && has(dir_fd, PYTORCH_METADATA_NAME))
		return fail(
			-EOPNOTSUPP,
			"this is PyTorch's own distributed checkpoint; restore it with libgmm.torch.distributed.StorageReader");
	if (has_manifest)
		snprintf(name, NAME_MAX + 1, MANIFEST_NAME);
	else if ((c->rank == NO_RANK || *c->rival) && has(dir_fd, PIPELINE_STEM ".json"))
		snprintf(name, NAME_MAX + 1, PIPELINE_STEM "%s%s.json", variant ? "." : "",
			 variant ?: "");
	else
		return 1;
	return 0;
}

/* A model that was exported into a checkpoint's directory must not hide the saves after it. */
static bool is_superseded(int dir_fd, const struct candidates *c)
{
	struct stat model, manifest;

	return c->is_usual && c->has_rank_files && !fstatat(dir_fd, c->best, &model, 0) &&
	       !fstatat(dir_fd, MANIFEST_NAME, &manifest, 0) &&
	       (compare(manifest.st_mtim.tv_sec, model.st_mtim.tv_sec) ?:
			compare(manifest.st_mtim.tv_nsec, model.st_mtim.tv_nsec)) > 0;
}

static int choose_among(int dir_fd, const struct candidates *c, const char *variant,
			char name[NAME_MAX + 1])
{
	int ret = strcmp(c->best, SINGLE_NAME) != 0 ? 0 : index_find_over_single(dir_fd, name);

	if (ret)
		return ret < 0 ? ret : 0;
	if (!variant && is_superseded(dir_fd, c))
		return fail(
			-EINVAL,
			"it has both \"%s\" and a later distributed checkpoint; name that file or " MANIFEST_NAME,
			c->best);
	ret = c->is_usual ? 1 : choose_description(dir_fd, c, variant, name);
	if (ret <= 0)
		return ret;
	if (c->rank == NO_RANK && *c->shard)
		return fail(
			-ENOENT,
			"it has shards such as \"%s\" but no index; download their index, such as " SINGLE_NAME
				INDEX_SUFFIX ", too",
			c->shard);
	if (c->rank == NO_RANK)
		return 1;
	if (*c->rival)
		return fail(-EINVAL,
			    "it has several checkpoints, such as \"%s\" and \"%s\"; name one%s",
			    c->best, c->rival, c->has_variants ? ", or a variant" : "");
	memcpy(name, c->best, NAME_MAX + 1);
	return 0;
}

/* Returns 1 and no name if the directory has no weights. */
static int choose(const char *dir, const char *variant, char name[NAME_MAX + 1])
{
	struct candidates c = { NO_RANK };
	DIR *listing = opendir(dir);
	struct dirent *entry;
	int ret;

	if (!listing)
		return fail_errno("list the directory");
	while ((entry = readdir(listing)))
		consider(&c, entry->d_name, variant);
	ret = choose_among(dirfd(listing), &c, variant, name);
	closedir(listing);
	return ret;
}

static int is_visible(const struct dirent *entry)
{
	return *entry->d_name != '.';
}

/* A download of one commit leaves no ref. Returns 1 if this is no cache. */
static int find_only_snapshot(const char *dir, char snapshot[NAME_MAX + 1])
{
	char *path = path_join(dir, "snapshots");
	struct dirent **found = NULL;
	int count = path ? scandir(path, &found, is_visible, alphasort) : -1, ret = 1;

	if (count < 0 && errno == ENOMEM)
		ret = no_memory();
	else if (count > 1)
		ret = fail(-ENOENT,
			   "the cache has no main branch here; name a directory in snapshots/");
	else if (count == 1)
		ret = snprintf(snapshot, NAME_MAX + 1, "snapshots/%s", found[0]->d_name) > NAME_MAX;
	while (count > 0)
		free(found[--count]);
	free(found);
	free(path);
	return ret;
}

/* Finds a model's files in the Hugging Face cache. Returns 1 if this is no such directory. */
static int find_snapshot(const char *dir, char snapshot[NAME_MAX + 1])
{
	char *path = path_join(dir, "refs/main"), commit[65];
	FILE *file = path ? fopen(path, "re") : NULL;
	int ret = 0;

	if (file && fscanf(file, " %64[0-9a-zA-Z]", commit) == 1)
		snprintf(snapshot, NAME_MAX + 1, "snapshots/%s", commit);
	else
		ret = !file && errno == ENOMEM ? no_memory() : find_only_snapshot(dir, snapshot);
	if (file)
		fclose(file);
	free(path);
	return ret;
}

int checkpoint_locate(const char *path, const char *variant, char **out)
{
	char name[NAME_MAX + 1], *snapshot = NULL;
	struct stat st;
	int ret;

	if (remote_is_url(path))
		return remote_locate(path, variant, out);
	if (stat(path, &st) || !S_ISDIR(st.st_mode)) {
		if (variant)
			return access(path, F_OK) ?
				       fail_errno("open") :
				       fail(-EINVAL,
					    "a variant needs a directory, and this is a file");
		*out = strdup(path);
		return *out ? 0 : no_memory();
	}

	ret = choose(path, variant, name);
	if (ret > 0 && !(ret = find_snapshot(path, name))) {
		path = snapshot = path_join(path, name);
		ret = snapshot ? choose(path, variant, name) : no_memory();
	}
	if (ret > 0 && variant)
		ret = fail(-ENOENT, "the directory has no weights of the variant \"%s\"", variant);
	else if (ret > 0)
		ret = fail(
			-ENOENT,
			"the directory has no safetensors file, none that torch.save wrote, and no index of any");
	if (!ret) {
		*out = path_join(path, name);
		ret = *out ? 0 : no_memory();
	}
	free(snapshot);
	return ret;
}

int gmm_checkpoint_locate(const char *path, const char *variant, char *buf, size_t size)
{
	int ret = path && buf ? file_names_check_variant(variant) : fail_null();
	char *found;

	if (ret)
		return ret;
	ret = checkpoint_locate(path, variant, &found);
	if (ret)
		return remote_is_url(path) ? ret : fail_in(ret, "%s", path);
	if (strlen(found) < size)
		memcpy(buf, found, strlen(found) + 1);
	else
		ret = fail(-ENOSPC, "the checkpoint's path needs %zu bytes, and the buffer has %zu",
			   strlen(found) + 1, size);
	free(found);
	return ret;
}
