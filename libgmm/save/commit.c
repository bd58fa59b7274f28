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
 *
 * A folder's commit reads the old index and changes names only under the lock
 * of its journal. A save that cannot get that lock changes nothing.
 */
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "checkpoint/checkpoint.h"
#include "save/header.h"
#include "io/io.h"
#include "save/commit.h"
#include "io/tmpname.h"

#define INDEX_NAME SINGLE_NAME INDEX_SUFFIX
/* Shards stay unnamed, and therefore open, until the commit unless there are more. */
#define MOST_KEPT_OPEN 64
#define MAX_GENERATION 10000
#define LOCK_TIMEOUT_MS 30000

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
	json_decref(old);
	return ret;
}

static int lock_folder(struct replacement *r)
{
	const struct tally tally = r->tally ? *r->tally : (struct tally){};
	struct backoff backoff = { LOCK_TIMEOUT_MS, tally.fn, tally.arg, tally.done, tally.total };

	return journal_lock(&r->journal, &r->folder, &backoff);
}

/* Under the lock. Gives the old shards, and removes those of killed saves. */
static int recover(struct replacement *r, json_t **old)
{
	int ret = list_old_shards(&r->folder, old);

	/* A damaged index does not say which shards are garbage. */
	if (ret || (!json_object_size(*old) && folder_has(&r->folder, INDEX_NAME)))
		return ret;
	return journal_recover(&r->journal, &r->folder, *old);
}

/* Frees room for the new files, if the lock is free. The commit tries again, and reports errors. */
static void recover_early(struct replacement *r)
{
	json_t *old = NULL;

	if (!journal_lock(&r->journal, &r->folder, &(struct backoff){}))
		recover(r, &old);
	json_decref(old);
	journal_unlock(&r->journal, &r->folder);
}

/* Under the lock. Names the new shards, and lists them and the old ones in the journal. */
static int plan_commit(struct replacement *r, json_t *old)
{
	const size_t count = r->plan->nr_shards > 1 ? r->plan->nr_shards : 0;
	int ret = count ? choose_generation(r, old) : 0;
	char buf[SHARD_NAME_MAX];
	const char *name;
	json_t *value;

	for (size_t i = 0; !ret && i < count; i++)
		ret = journal_add(&r->journal, &r->folder, file_name(r, i, buf),
				  r->folder.in_place ? NULL : r->drafts[i].name);
	json_object_foreach(old, name, value)
		ret = ret ?: journal_add(&r->journal, &r->folder, name, name);
	return ret ? ret : journal_write(&r->journal, &r->folder);
}

static int begin_commit(struct replacement *r)
{
	return lock_folder(r) ?: recover(r, &r->old_shards) ?: plan_commit(r, r->old_shards);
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
	if (!ret)
		ret = look_at_model(r);
	if (ret)
		return ret;
	/* Without rename the files get their names at once, so the whole save is the commit. */
	if (r->folder.in_place)
		return begin_commit(r);
	if (r->folder.has_journals)
		recover_early(r);
	return 0;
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
	r->journal.keep = r->journal.shards;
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

static int name_shard(struct replacement *r, size_t index)
{
	struct draft *draft = &r->drafts[index];
	char name[SHARD_NAME_MAX];
	int ret = draft_rename(draft, &r->folder, file_name(r, index, name));

	/* If it has happened all the same, only the journal knows the file's name. */
	if (ret && !folder_has(&r->folder, draft->name))
		r->journal.keep = true;
	return ret;
}

/*
 * Removes the entry point @old now that @new is in place. @new is checked again, since the lock
 * does not exclude a machine with which the mount shares no locks.
 */
static int remove_superseded(const struct folder *folder, const char *old, const char *new)
{
	if (!folder_has(folder, new))
		return fail(-EEXIST, "another save has replaced the new checkpoint already");
	if (unlinkat(folder->fd, old, 0))
		return fail_errno("remove it");
	return 0;
}

static int commit_shards(struct replacement *r)
{
	int ret = 0;

	for (size_t i = 0; !ret && i < r->plan->nr_shards; i++)
		ret = name_shard(r, i);
	if (!ret)
		ret = folder_sync(&r->folder);
	if (!ret)
		ret = commit_index(r);
	if (ret || !folder_has(&r->folder, SINGLE_NAME))
		return ret;
	ret = remove_superseded(&r->folder, SINGLE_NAME, INDEX_NAME);
	return ret ? fail_in(ret, "the old " SINGLE_NAME " hides the new shards") : sync_commit(r);
}

/* The save has succeeded, so what cannot be removed is left to a later one. */
static void remove_old(struct replacement *r)
{
	const char *name;
	json_t *value;

	/* No index may outlast its shards. */
	if (r->plan->nr_shards == 1 && folder_has(&r->folder, INDEX_NAME) &&
	    (remove_superseded(&r->folder, INDEX_NAME, SINGLE_NAME) || folder_sync(&r->folder)))
		return;
	r->journal.keep = false;
	json_object_foreach(r->old_shards, name, value)
		if (unlinkat(r->folder.fd, name, 0) && errno != ENOENT)
			r->journal.keep = true;
}

/* The lock lasts until replace_end(), which may have shards to take back. */
static int commit_model(struct replacement *r)
{
	int ret = r->folder.in_place ? 0 : begin_commit(r);

	if (!ret)
		ret = r->plan->nr_shards == 1 ? commit_file(r) : commit_shards(r);
	if (!ret)
		remove_old(r);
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
	if (r->folder.fd >= 0) {
		journal_unlock(&r->journal, &r->folder);
		folder_close(&r->folder);
	}
	json_decref(r->old_shards);
	if (r->made)
		rmdir(r->made);
	free(r->made);
	free(r->drafts);
	*r = (struct replacement){};
}
