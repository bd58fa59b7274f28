// SPDX-License-Identifier: MIT
/* Opens a checkpoint's files, and makes one list of what they hold. */
#include <fcntl.h>
#include <string.h>

#include "checkpoint/cast_exempt.h"
#include "checkpoint/components.h"
#include "checkpoint/distributed/distributed.h"
#include "checkpoint/index.h"
#include "checkpoint/remote.h"

/* How many times an open starts again because a save has replaced the checkpoint. */
#define OPEN_TRIES 8

/* Tensors that the index omits count too, as they do for transformers. */
static int enter_name(struct gmm_checkpoint *checkpoint, const json_t *map, struct entry *entry)
{
	struct entry **slot = entry_table_slot(&checkpoint->names, entry->name);

	if (!*slot)
		*slot = entry;
	if (*slot == entry || (!entry->unlisted && json_object_get(map, entry->name)))
		return 0;
	return fail(-EBADMSG, "tensor \"%.200s\" is in both %s and %s, and in no index",
		    entry->name, (*slot)->shard->source->name, entry->shard->source->name);
}

/* Skips an entry whose name belongs to another. */
static int list_entry(struct gmm_checkpoint *checkpoint, struct entry *entry)
{
	const struct entry *named = checkpoint_entry(checkpoint, entry->name);

	if (named != entry)
		return 0;
	entry->index = checkpoint->entries.count;
	return vec_push(&checkpoint->entries, entry);
}

static int list_view(struct gmm_checkpoint *checkpoint, const json_t *map, struct view *view)
{
	if (!view->base->unlisted && checkpoint_entry(checkpoint, view->base->name) != view->base)
		return fail(-EBADMSG,
			    "\"%.200s\" is a view of a tensor in %s, "
			    "which the index takes from another shard",
			    view->entry.name, view->entry.shard->source->name);
	return enter_name(checkpoint, map, &view->entry) ?: list_entry(checkpoint, &view->entry);
}

/* Numbers the unlisted bases that have listed views. No such base has the index 0. */
static int list_bases(struct gmm_checkpoint *checkpoint, const json_t *map)
{
	int ret = 0;

	for (size_t i = 0; i < checkpoint->entries.count && !ret; i++) {
		const struct view *view = checkpoint->entries.at[i]->view;
		struct entry *base;

		if (!view || !view->base->unlisted || view->base->index)
			continue;
		base = *entry_table_slot(&view->base->shard->names, view->base->name);
		base->index = checkpoint->entries.count + 1 + checkpoint->bases.count;
		ret = enter_name(checkpoint, map, base) ?: vec_push(&checkpoint->bases, base);
	}
	return ret;
}

/* Each key gets its value from the first shard that has it. */
static int list_metadata(struct gmm_checkpoint *checkpoint)
{
	struct metadata *merged = &checkpoint->merged_metadata;
	const char *unsupported = checkpoint->unsupported;

	checkpoint->metadata = &checkpoint->shards->metadata;
	if (checkpoint->nr_shards == 1 && !unsupported)
		return 0;
	checkpoint->metadata = merged;
	if (unsupported &&
	    vec_push(&merged->pairs,
		     (struct metadata_pair){ UNSUPPORTED_KEY, unsupported, strlen(unsupported) }))
		return -ENOMEM;
	for (size_t i = 0; i < checkpoint->nr_shards; i++)
		for (size_t k = 0; k < checkpoint->shards[i].metadata.pairs.count; k++)
			if (vec_push(&merged->pairs, checkpoint->shards[i].metadata.pairs.at[k]))
				return -ENOMEM;
	return metadata_index(merged, false);
}

static int list_contents(struct gmm_checkpoint *checkpoint, const json_t *map)
{
	struct shard *first = checkpoint->shards, *end = first + checkpoint->nr_shards;
	int ret = map ? 0 :
			entry_table_reset(&checkpoint->names,
					  first->entries.count + first->views.count);

	for (struct shard *shard = first; shard < end && !ret; shard++) {
		if (shard->mismatch)
			checkpoint->suspect = shard;
		for (size_t i = 0; i < shard->entries.count && !ret; i++)
			if (!shard->entries.at[i].unlisted)
				ret = enter_name(checkpoint, map, &shard->entries.at[i]);
	}
	if (!ret)
		ret = checkpoint_tie_copies(checkpoint);
	for (struct shard *shard = first; shard < end && !ret; shard++)
		for (size_t i = 0; i < shard->entries.count && !ret; i++)
			ret = list_entry(checkpoint, &shard->entries.at[i]);
	for (size_t i = 0; i < checkpoint->copies.count && !ret; i++) {
		struct view *view = &checkpoint->copies.at[i];

		view->copy->index = checkpoint->entries.count;
		ret = list_entry(checkpoint, &view->entry);
	}
	for (struct shard *shard = first; shard < end; shard++)
		for (size_t i = 0; i < shard->views.count && !ret; i++)
			ret = list_view(checkpoint, map, &shard->views.at[i]);
	if (!ret)
		ret = list_bases(checkpoint, map) ?: checkpoint_list_unsupported(checkpoint);
	if (ret)
		return ret;
	cast_exempt_note_views(checkpoint);
	return list_metadata(checkpoint);
}

/* Takes ownership of @file, also on failure. */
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
	ret = checkpoint->only_safetensors ? shard_check_safetensors(file) : 0;
	if (!ret)
		ret = shard_read_header(checkpoint->shards) ?:
							      distributed_expand(checkpoint->shards);
	return ret ? ret : list_contents(checkpoint, NULL);
}

/* Returns whether @path now leads to another file than @found, which is open as @file or NULL. */
static bool was_replaced(const char *path, const char *found, struct source *file)
{
	const struct stat *then = file ? &source_as_file(file)->stat : NULL;
	struct stat now;
	bool replaced;
	char *current;

	if (checkpoint_locate(path, NULL, &current))
		return false;
	replaced = strcmp(current, found) != 0 ||
		   (then && !stat(current, &now) &&
		    (now.st_ino != then->st_ino || now.st_dev != then->st_dev));
	free(current);
	return replaced;
}

/* Returns 1 if @may_retry and a save has interfered. Later saves reuse the names of shards. */
static int read_located(struct gmm_checkpoint *checkpoint, const char *path, bool may_retry)
{
	struct saved_error error = {};
	struct shard file = {};
	json_t *map = NULL;
	int ret = source_file_open(AT_FDCWD, checkpoint->path, &file.source);

	if (!ret)
		ret = shard_open(&file, file.source) ?: index_read(&file, &map);
	if (!ret && !map)
		return read_single(checkpoint, &file);
	if (!ret)
		ret = index_open_shards(checkpoint, file.source, map);
	if (!ret)
		ret = list_contents(checkpoint, map);

	error_save(&error, ret);
	if (was_replaced(path, checkpoint->path, file.source))
		ret = may_retry ? 1 : fail(-EBADMSG, "it keeps being replaced while it is opened");
	else
		ret = error_restore(&error);
	json_decref(map);
	shard_close(&file);
	return ret;
}

static int open_path(const char *path, bool only_safetensors, struct gmm_checkpoint **out)
{
	int ret = 1;

	for (int tries = 1; ret > 0; tries++) {
		struct gmm_checkpoint *checkpoint = calloc(1, sizeof(*checkpoint));

		ret = checkpoint ? checkpoint_locate(path, NULL, &checkpoint->path) : no_memory();
		if (!ret) {
			checkpoint->only_safetensors = only_safetensors;
			if (!only_safetensors && components_is_pipeline(checkpoint->path))
				ret = components_open(checkpoint);
			else
				ret = read_located(checkpoint, path, tries < OPEN_TRIES);
		}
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

int gmm_checkpoint_open(const char *path, struct gmm_checkpoint **out)
{
	if (!path || !out)
		return fail_null();
	return remote_is_url(path) ? remote_open(path, out) : open_path(path, false, out);
}

/* A URL's format is known only once it is open. */
int checkpoint_open_safetensors(const char *path, struct gmm_checkpoint **out)
{
	int ret = remote_is_url(path) ? remote_open(path, out) : open_path(path, true, out);

	if (ret)
		return ret;
	for (size_t i = 0; i < (*out)->nr_shards && !ret; i++)
		ret = shard_check_safetensors(&(*out)->shards[i]);
	if (ret) {
		error_prefix("%s", (*out)->path);
		gmm_checkpoint_close(*out);
		*out = NULL;
	}
	return ret;
}

/* Takes ownership of @source, also on failure. */
static int read_source(struct gmm_checkpoint *checkpoint, struct source *source)
{
	struct shard file;
	json_t *map = NULL;
	int ret = shard_open(&file, source) ?: index_read(&file, &map);

	if (!ret && !map)
		return read_single(checkpoint, &file);
	if (!ret)
		ret = index_open_shards(checkpoint, source, map) ?: list_contents(checkpoint, map);
	json_decref(map);
	shard_close(&file);
	return ret;
}

int checkpoint_open_source(struct source *source, struct gmm_checkpoint **out)
{
	struct gmm_checkpoint *checkpoint = calloc(1, sizeof(*checkpoint));
	int ret;

	if (!checkpoint || !(checkpoint->path = strdup(source->name))) {
		source_close(source);
		free(checkpoint);
		return no_memory();
	}
	ret = read_source(checkpoint, source);
	if (ret) {
		error_prefix("%s", checkpoint->path);
		gmm_checkpoint_close(checkpoint);
		return ret;
	}
	*out = checkpoint;
	return 0;
}

int gmm_checkpoint_open_memory(const void *bytes, size_t size, struct gmm_checkpoint **out)
{
	static const char name[] = "(memory)";
	struct gmm_checkpoint *checkpoint;
	struct shard file;
	int ret;

	if ((!bytes && size) || !out)
		return fail_null();
	checkpoint = calloc(1, sizeof(*checkpoint));
	if (!checkpoint)
		return no_memory();
	checkpoint->path = strdup(name);
	ret = checkpoint->path ? source_memory_open(name, bytes, size, &file.source) : no_memory();
	/* Reading memory cannot fail, so the shard is never left to close here. */
	if (!ret)
		ret = shard_open(&file, file.source) ?: read_single(checkpoint, &file);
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
	components_close(checkpoint);
	free(checkpoint->shards);
	free(checkpoint->entries.at);
	free(checkpoint->bases.at);
	free(checkpoint->unsupported);
	free(checkpoint->names.slots);
	free(checkpoint->copies.at);
	metadata_clear(&checkpoint->merged_metadata);
	free(checkpoint->path);
	free(checkpoint);
}
