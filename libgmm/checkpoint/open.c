// SPDX-License-Identifier: MIT
/* Opens a checkpoint's files, and makes one list of what they hold. */
#include <string.h>

#include "checkpoint/checkpoint.h"
#include "checkpoint/cast_exempt.h"

/* How often an open starts again because a save has replaced the checkpoint under it. */
#define OPEN_TRIES 8

/* Those that an index leaves out count too, as they do for transformers. */
static int enter_name(struct gmm_checkpoint *checkpoint, const json_t *map, struct entry *entry)
{
	struct entry **slot = names_slot(&checkpoint->names, entry->name);

	if (!*slot)
		*slot = entry;
	if (*slot == entry || json_object_get(map, entry->name))
		return 0;
	return fail(-EBADMSG, "tensor \"%.200s\" is in both %s and %s, and in no index",
		    entry->name, (*slot)->shard->path, entry->shard->path);
}

/* Unless its name stands for another. */
static int list_entry(struct gmm_checkpoint *checkpoint, struct entry *entry)
{
	const struct entry *named = checkpoint_entry(checkpoint, entry->name);

	if (named != entry)
		return 0;
	entry->index = checkpoint->entries.count;
	return vec_push(&checkpoint->entries, entry);
}

/* Of each key, the value in the first shard that has it. */
static int list_metadata(struct gmm_checkpoint *checkpoint)
{
	json_t *seen = json_object(), *value;
	int ret = seen ? 0 : no_memory();
	const char *key;

	for (size_t i = 0; i < checkpoint->nr_shards; i++) {
		json_object_foreach(checkpoint->shards[i].metadata, key, value) {
			if (ret || json_object_get(seen, key))
				continue;
			ret = vec_push(&checkpoint->metadata,
				       (struct checkpoint_pair){ key, value });
			if (i + 1 < checkpoint->nr_shards &&
			    json_object_set_nocheck(seen, key, value))
				ret = no_memory();
		}
	}
	json_decref(seen);
	return ret;
}

static int list_contents(struct gmm_checkpoint *checkpoint, const json_t *map)
{
	struct shard *first = checkpoint->shards, *end = first + checkpoint->nr_shards;
	int ret =
		map ? 0 :
		      names_reserve(&checkpoint->names, first->entries.count + first->views.count);

	for (struct shard *shard = first; shard < end && !ret; shard++) {
		if (shard->mismatch)
			checkpoint->suspect = shard;
		for (size_t i = 0; i < shard->entries.count && !ret; i++)
			ret = enter_name(checkpoint, map, &shard->entries.at[i]);
	}
	if (!ret)
		ret = copies_tie(checkpoint);
	for (struct shard *shard = first; shard < end && !ret; shard++)
		for (size_t i = 0; i < shard->entries.count && !ret; i++)
			ret = list_entry(checkpoint, &shard->entries.at[i]);
	for (size_t i = 0; i < checkpoint->copies.count && !ret; i++) {
		struct view *view = &checkpoint->copies.at[i];

		view->copy->index = checkpoint->entries.count;
		ret = list_entry(checkpoint, &view->entry);
	}
	for (struct shard *shard = first; shard < end; shard++) {
		for (size_t i = 0; i < shard->views.count && !ret; i++) {
			struct view *view = &shard->views.at[i];

			if (checkpoint_entry(checkpoint, view->base->name) != view->base)
				return fail(-EBADMSG,
					    "\"%.200s\" is a view of a tensor in %s, "
					    "which the index takes from another shard",
					    view->entry.name, shard->path);
			ret = enter_name(checkpoint, map, &view->entry) ?:
				      list_entry(checkpoint, &view->entry);
		}
	}
	if (ret)
		return ret;
	exempt_note_views(checkpoint);
	return list_metadata(checkpoint);
}

/* Takes @file over, on failure too. */
static int read_single(struct gmm_checkpoint *checkpoint, struct shard *file)
{
	int ret;

	checkpoint->shards = malloc(sizeof(*file));
	if (!checkpoint->shards) {
		shard_close(file);
		return no_memory();
	}
	memcpy(checkpoint->shards, file, sizeof(*file));
	checkpoint->nr_shards = 1;
	ret = header_read(checkpoint->shards);
	return ret ? ret : list_contents(checkpoint, NULL);
}

/* Whether a folder or a name leads elsewhere by now. */
static bool has_moved(const char *path, const struct shard *file)
{
	struct stat now;
	char *found;
	bool moved;

	if (locate(path, &found))
		return false;
	moved = strcmp(found, file->path) != 0 ||
		(file->fd >= 0 && !stat(found, &now) &&
		 (now.st_ino != file->stat.st_ino || now.st_dev != file->stat.st_dev));
	free(found);
	return moved;
}

/* Returns 1 if a save got in the way and @may_retry. Shards' names come back in later saves. */
static int read_located(struct gmm_checkpoint *checkpoint, const char *path, bool may_retry)
{
	struct kept_error error = {};
	json_t *map = NULL;
	struct shard file;
	int ret = shard_open_file(&file, strdup(checkpoint->path));

	if (!ret)
		ret = index_read(&file, &map);
	if (!ret && !map)
		return read_single(checkpoint, &file);
	if (!ret)
		ret = index_open_shards(checkpoint, map);
	if (!ret)
		ret = list_contents(checkpoint, map);

	error_keep(&error, ret);
	if (file.path && has_moved(path, &file))
		ret = may_retry ? 1 : fail(-EBADMSG, "it keeps being replaced while it is opened");
	else
		ret = error_recall(&error);
	json_decref(map);
	shard_close(&file);
	return ret;
}

int gmm_checkpoint_open(const char *path, struct gmm_checkpoint **out)
{
	int ret = 1;

	if (!path || !out)
		return fail_null();
	for (int tries = 1; ret > 0; tries++) {
		struct gmm_checkpoint *checkpoint = calloc(1, sizeof(*checkpoint));

		ret = checkpoint ? locate(path, &checkpoint->path) : no_memory();
		if (!ret)
			ret = read_located(checkpoint, path, tries < OPEN_TRIES);
		if (ret < 0)
			error_prefix("%s",
				     checkpoint && checkpoint->path ? checkpoint->path : path);
		if (ret)
			gmm_checkpoint_close(checkpoint);
		else
			*out = checkpoint;
	}
	return ret;
}

int gmm_checkpoint_open_memory(const void *bytes, size_t size, struct gmm_checkpoint **out)
{
	static const char name[] = "(memory)";
	struct gmm_checkpoint *checkpoint;
	struct shard file = { .fd = -1, .memory = bytes, .size = size };
	int ret;

	if ((!bytes && size) || !out)
		return fail_null();
	checkpoint = calloc(1, sizeof(*checkpoint));
	if (!checkpoint)
		return no_memory();
	checkpoint->path = strdup(name);
	file.path = checkpoint->path ? strdup(name) : NULL;
	ret = file.path ? read_single(checkpoint, &file) : no_memory();
	if (ret) {
		gmm_checkpoint_close(checkpoint);
		return fail_in(ret, "%s", name);
	}
	*out = checkpoint;
	return 0;
}

void gmm_checkpoint_close(struct gmm_checkpoint *checkpoint)
{
	if (!checkpoint)
		return;
	for (size_t i = 0; i < checkpoint->nr_shards; i++)
		shard_close(&checkpoint->shards[i]);
	free(checkpoint->shards);
	free(checkpoint->entries.at);
	free(checkpoint->names.slots);
	free(checkpoint->copies.at);
	free(checkpoint->metadata.at);
	free(checkpoint->path);
	free(checkpoint);
}
