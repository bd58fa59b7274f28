// SPDX-License-Identifier: MIT
/*
 * A reader of a folder takes model.safetensors, or else the index. So one step
 * commits a save, and everything that it relies on is durable before it:
 *
 *	to one file:			the rename of model.safetensors
 *	to shards, from shards:		the rename of the index
 *	to shards, from one file:	the removal of model.safetensors
 *
 * New shards never take a name that exists or that the old index mentions. The
 * old files go only once the commit is durable. No such step exists where
 * model.safetensors is itself one of several shards, so that folder is refused.
 */
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "file/checkpoint.h"
#include "file/compose.h"
#include "file/io.h"
#include "file/replace.h"

#define INDEX_NAME SINGLE_NAME INDEX_SUFFIX
/* Shards stay unnamed, and therefore open, until the commit unless there are more. */
#define MOST_KEPT_OPEN 64
#define MAX_GENERATION 10000

static int check_single_is_no_shard(const struct folder *folder)
{
	char index[NAME_MAX + 1];
	int ret = index_find_over_single(folder->fd, index);

	if (ret <= 0)
		return ret;
	return fail(-EEXIST,
		    "\"%s\" names " SINGLE_NAME " as one of several shards, and those cannot be "
		    "replaced in one step; save to another folder",
		    index);
}

/*
 * The shards of the folder's index, as the keys of an object. Whatever else an
 * index names is not this save's to remove, and a damaged one names nothing.
 */
static int list_old_shards(const struct folder *folder, json_t **out)
{
	json_t *map = NULL, *value;
	const char *tensor;
	int ret;

	*out = json_object();
	ret = *out ? check_single_is_no_shard(folder) : no_memory();
	if (!ret)
		ret = index_read_at(folder->fd, INDEX_NAME, &map);
	json_object_foreach(map, tensor, value) {
		const char *name = json_string_value(value);

		if (!ret && name && !strchr(name, '/') && ends_in(name, ".safetensors") &&
		    strcmp(name, SINGLE_NAME) != 0 && json_object_set_new(*out, name, json_null()))
			ret = no_memory();
	}
	json_decref(map);
	return ret;
}

static int choose_generation(struct replacement *r, const json_t *old)
{
	const size_t count = r->plan->nr_shards;
	char name[SHARD_NAME_MAX];

	for (r->generation = 0; r->generation < MAX_GENERATION; r->generation++) {
		size_t i;

		for (i = 0; i < count; i++) {
			shard_name(name, r->generation, i, count);
			if (json_object_get(old, name) || folder_has(&r->folder, name))
				break;
		}
		if (i == count)
			return 0;
	}
	return fail(-EIO, "cannot find unused names for the shards");
}

static const char *file_name(const struct replacement *r, size_t shard, char buf[SHARD_NAME_MAX])
{
	if (r->plan->nr_shards == 1)
		return r->name[0] ? r->name : SINGLE_NAME;
	shard_name(buf, r->generation, shard, r->plan->nr_shards);
	return buf;
}

/* Leaves @old alone if there is no such file. */
static int look_at(const struct replacement *r, const char *name, struct stat *old)
{
	struct stat st;

	if (r->folder.in_place && folder_has(&r->folder, name))
		return fail(
			-EEXIST,
			"\"%s\" exists, and this mount cannot rename a file to replace it safely; save under a new name",
			name);
	if (fstatat(r->folder.fd, name, &st, 0))
		return 0;
	if (!S_ISREG(st.st_mode))
		return fail(-EINVAL, "\"%s\" is a folder or a special file; name a regular one",
			    name);
	*old = st;
	return 0;
}

static int look_at_model(struct replacement *r)
{
	json_t *old = NULL;
	const char *first;
	int ret = look_at(r, INDEX_NAME, &r->old_index);

	if (!ret)
		ret = list_old_shards(&r->folder, &old);
	r->old_weights = r->old_index;
	first = json_object_iter_key(json_object_iter(old));
	if (!ret && first)
		ret = look_at(r, first, &r->old_weights);
	if (!ret)
		ret = look_at(r, SINGLE_NAME, &r->old_weights);
	if (!r->old_index.st_mode)
		r->old_index = r->old_weights;
	if (!ret && r->folder.in_place)
		ret = choose_generation(r, old);
	json_decref(old);
	return ret;
}

static int begin_model(struct replacement *r, const char *path, bool make)
{
	int ret;

	if (make) {
		r->made = strdup(path);
		if (!r->made)
			return no_memory();
		if (mkdir(path, 0777)) {
			ret = errno == EEXIST ? 0 : fail_errno("make the folder");
			free(r->made);
			r->made = NULL;
			if (ret)
				return ret;
		}
	}
	ret = folder_open(&r->folder, path);
	if (!ret && r->made)
		ret = folder_sync_parent(&r->folder);
	return ret ? ret : look_at_model(r);
}

static int begin_file(struct replacement *r, const char *path)
{
	const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
	char *folder;
	int ret;

	if (ends_in(name, ".safetensors" INDEX_SUFFIX))
		return fail(-EINVAL, "that is the name of an index; name its folder");
	if (strlen(name) > NAME_MAX)
		return fail(-EINVAL, "a file's name has at most %d bytes", NAME_MAX);
	snprintf(r->name, sizeof(r->name), "%s", name);

	folder = slash ? strndup(path, name - path) : strdup(".");
	ret = folder ? folder_open(&r->folder, folder) : no_memory();
	free(folder);
	return ret ? ret : look_at(r, *name ? name : ".", &r->old_weights);
}

int replace_begin(struct replacement *r, const char *path, enum target target, bool durable,
		  struct plan *plan)
{
	struct stat st;
	bool exists = !stat(path, &st);
	bool model =
		target == TARGET_FOLDER ||
		(target == TARGET_EITHER && (exists ? S_ISDIR(st.st_mode) : ends_in(path, "/")));
	int ret;

	*r = (struct replacement){ plan, { -1, durable } };
	if (!*path)
		return fail(-EINVAL, "the path is empty");
	if (model && exists && !S_ISDIR(st.st_mode))
		return fail(-EINVAL, "shards need a folder, and this is a file");
	ret = plan_compose(plan);
	if (ret)
		return ret;

	r->drafts = new_array(plan->nr_shards, sizeof(*r->drafts));
	if (!r->drafts)
		return no_memory();
	for (size_t i = 0; i < plan->nr_shards; i++)
		r->drafts[i].fd = -1;
	return model ? begin_model(r, path, !exists) : begin_file(r, path);
}

int replace_open(struct replacement *r, size_t index)
{
	const struct shard_plan *shard = &r->plan->shards[index];
	struct draft *draft = &r->drafts[index];
	char name[SHARD_NAME_MAX];
	int ret;

	if (draft->fd >= 0)
		return draft->fd;
	ret = draft_open(draft, &r->folder, file_name(r, index, name), &r->old_weights);
	if (ret)
		return ret;
	/* Only for speed. The writes find out themselves if there is no room. */
	if (!r->folder.sequential)
		fallocate(draft->fd, 0, 0, shard->header_size + shard->data_size);
	return draft->fd;
}

static int finish(struct draft *draft, const struct folder *folder)
{
	int ret = draft_sync(draft, folder);

	return ret ? ret : draft_close(draft, folder);
}

int replace_written(struct replacement *r, size_t shard)
{
	if (r->plan->nr_shards <= MOST_KEPT_OPEN && !r->folder.sequential)
		return 0;
	return finish(&r->drafts[shard], &r->folder);
}

/* From here on a reader may need the new files. */
static void keep_all(struct replacement *r)
{
	for (size_t i = 0; i < r->plan->nr_shards; i++)
		draft_keep(&r->drafts[i]);
	free(r->made);
	r->made = NULL;
}

static int sync_commit(struct replacement *r)
{
	int ret = folder_sync(&r->folder);

	return ret ? fail_in(ret, "the new files are in place, but may not outlast a crash") : 0;
}

static int commit_file(struct replacement *r)
{
	int ret = draft_rename(r->drafts, &r->folder, file_name(r, 0, NULL));

	if (ret)
		return ret;
	keep_all(r);
	return sync_commit(r);
}

static int write_index(struct replacement *r, struct draft *index)
{
	size_t size;
	char *text;
	int ret = compose_index(r->plan, r->generation, &text, &size);

	if (!ret)
		ret = draft_open(index, &r->folder, INDEX_NAME, &r->old_index);
	if (!ret)
		ret = io_write(index->fd, text, size, 0);
	free(text);
	return ret ? ret : finish(index, &r->folder);
}

static int commit_index(struct replacement *r)
{
	struct draft index = { -1 };
	int ret = write_index(r, &index);

	if (!ret) {
		ret = draft_rename(&index, &r->folder, INDEX_NAME);
		/* Over a network a rename can fail and have happened all the same. */
		if (!ret || faccessat(r->folder.fd, index.name, F_OK, 0)) {
			draft_keep(&index);
			keep_all(r);
		}
	}
	draft_discard(&index, &r->folder);
	return ret ? ret : sync_commit(r);
}

static int commit_shards(struct replacement *r, const json_t *old)
{
	int ret = r->folder.in_place ? 0 : choose_generation(r, old);
	char name[SHARD_NAME_MAX];

	for (size_t i = 0; !ret && i < r->plan->nr_shards; i++)
		ret = draft_rename(&r->drafts[i], &r->folder, file_name(r, i, name));
	if (!ret)
		ret = folder_sync(&r->folder);
	if (!ret)
		ret = commit_index(r);
	if (ret || !folder_has(&r->folder, SINGLE_NAME))
		return ret;
	if (unlinkat(r->folder.fd, SINGLE_NAME, 0))
		return fail_errno("remove the old " SINGLE_NAME ", which hides the new shards");
	return sync_commit(r);
}

/* The save has succeeded, so what cannot be removed only takes room. */
static void remove_old(struct replacement *r, json_t *old)
{
	const char *name;
	json_t *value;

	/* No index may outlast its shards. */
	if (r->plan->nr_shards == 1 &&
	    (unlinkat(r->folder.fd, INDEX_NAME, 0) || folder_sync(&r->folder)))
		return;
	json_object_foreach(old, name, value)
		unlinkat(r->folder.fd, name, 0);
}

static int commit_model(struct replacement *r)
{
	json_t *old;
	int ret;

	folder_lock(&r->folder);
	ret = list_old_shards(&r->folder, &old);
	if (!ret)
		ret = r->plan->nr_shards == 1 ? commit_file(r) : commit_shards(r, old);
	if (!ret)
		remove_old(r, old);
	folder_unlock(&r->folder);
	json_decref(old);
	return ret;
}

int replace_commit(struct replacement *r)
{
	int ret = 0;

	/* The long waits come first, while a kill still leaves nothing behind. */
	for (size_t i = 0; !ret && i < r->plan->nr_shards; i++)
		ret = draft_sync(&r->drafts[i], &r->folder);
	for (size_t i = 0; !ret && i < r->plan->nr_shards; i++)
		ret = draft_close(&r->drafts[i], &r->folder);
	if (ret)
		return ret;
	return r->name[0] ? commit_file(r) : commit_model(r);
}

void replace_end(struct replacement *r)
{
	if (!r->plan)
		return;
	for (size_t i = 0; r->drafts && i < r->plan->nr_shards; i++)
		draft_discard(&r->drafts[i], &r->folder);
	if (r->folder.fd >= 0)
		close(r->folder.fd);
	if (r->made)
		rmdir(r->made);
	free(r->made);
	free(r->drafts);
	*r = (struct replacement){};
}
