// SPDX-License-Identifier: MIT
/*
 * A reader of a directory takes model.safetensors, or else the index. So a single step commits a
 * save, and everything that it relies on is durable before it:
 *
 *	to one file:			the rename of model.safetensors
 *	to shards, from shards:		the rename of the index
 *	to shards, from one file:	the removal of model.safetensors
 *
 * New shards never take a name that exists or that the old index lists. The old files are removed
 * only once the commit is durable. No single step exists if model.safetensors is itself one of
 * several shards, so such a directory is refused.
 *
 * A commit to a directory reads the old index and changes names only while it holds the journal's
 * lock. A save that cannot get that lock changes nothing.
 */
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "checkpoint/index.h"
#include "io/path.h"
#include "io/url.h"
#include "save/header.h"
#include "io/io.h"
#include "save/commit.h"

#define INDEX_NAME SINGLE_NAME INDEX_SUFFIX
/* Up to this many shards stay unnamed, and therefore open, until the commit. */
#define MOST_KEPT_OPEN 64
#define MAX_GENERATION 10000
#define LOCK_TIMEOUT_MS 30000

static int check_single_is_no_shard(const struct dir *dir)
{
	char index[NAME_MAX + 1];
	int ret = index_find_over_single(dir->fd, index);

	if (ret <= 0)
		return ret;
	return fail(-EEXIST,
		    "\"%s\" names " SINGLE_NAME " as one of several shards, and those cannot be "
		    "replaced in one step; save to another directory",
		    index);
}

/*
 * Lists the shards of the directory's index, as the keys of an object. Other files that the index
 * names must not be removed by this save. A damaged index lists nothing.
 */
static int list_old_shards(const struct dir *dir, json_t **out)
{
	json_t *map = NULL, *value;
	const char *tensor;
	int ret;

	*out = json_object();
	ret = *out ? check_single_is_no_shard(dir) : no_memory();
	if (!ret)
		ret = index_read_at(dir->fd, INDEX_NAME, &map);
	json_object_foreach(map, tensor, value) {
		const char *name = json_string_value(value);

		if (!ret && name && !strchr(name, '/') && path_has_suffix(name, ".safetensors") &&
		    strcmp(name, SINGLE_NAME) != 0 && json_object_set_new(*out, name, json_null()))
			ret = no_memory();
	}
	json_decref(map);
	return ret;
}

static int choose_generation(struct commit *c, const json_t *old)
{
	const size_t count = c->plan->nr_shards;
	char name[SHARD_NAME_MAX];

	for (c->generation = 0; c->generation < MAX_GENERATION; c->generation++) {
		size_t i;

		for (i = 0; i < count; i++) {
			save_shard_name(name, c->generation, i, count);
			if (json_object_get(old, name) || dir_has(&c->dir, name))
				break;
		}
		if (i == count)
			return 0;
	}
	return fail(-EIO, "cannot find unused names for the shards");
}

static const char *file_name(const struct commit *c, size_t shard, char buf[SHARD_NAME_MAX])
{
	if (c->plan->nr_shards == 1)
		return c->name[0] ? c->name : SINGLE_NAME;
	save_shard_name(buf, c->generation, shard, c->plan->nr_shards);
	return buf;
}

/* Checks that @name can be replaced, and fills in @old if it exists. */
static int stat_old_file(const struct commit *c, const char *name, struct stat *old)
{
	struct stat st;

	if (c->dir.in_place && dir_has(&c->dir, name))
		return fail(
			-EEXIST,
			"\"%s\" exists, and this mount cannot rename a file to replace it safely; save under a new name",
			name);
	if (fstatat(c->dir.fd, name, &st, 0))
		return 0;
	if (!S_ISREG(st.st_mode))
		return fail(-EINVAL, "\"%s\" is a directory or a special file; name a regular one",
			    name);
	*old = st;
	return 0;
}

static int stat_old_model(struct commit *c)
{
	json_t *old = NULL;
	const char *first;
	int ret = stat_old_file(c, INDEX_NAME, &c->old_index);

	if (!ret)
		ret = list_old_shards(&c->dir, &old);
	c->old_weights = c->old_index;
	first = json_object_iter_key(json_object_iter(old));
	if (!ret && first)
		ret = stat_old_file(c, first, &c->old_weights);
	if (!ret)
		ret = stat_old_file(c, SINGLE_NAME, &c->old_weights);
	if (!c->old_index.st_mode)
		c->old_index = c->old_weights;
	json_decref(old);
	return ret;
}

static int lock_dir(struct commit *c)
{
	const struct save_progress progress = c->progress ? *c->progress : (struct save_progress){};
	struct backoff backoff = { LOCK_TIMEOUT_MS, progress.fn, progress.arg, progress.done,
				   progress.total };

	return journal_lock(&c->journal, &c->dir, &backoff);
}

/* Lists the old shards, and removes those of killed saves. Caller holds the lock. */
static int recover(struct commit *c, json_t **old)
{
	int ret = list_old_shards(&c->dir, old);

	/* A damaged index does not say which shards are garbage. */
	if (ret || (!json_object_size(*old) && dir_has(&c->dir, INDEX_NAME)))
		return ret;
	return journal_recover(&c->journal, &c->dir, *old);
}

/* Frees disk space early, if the lock is free. The commit tries again, and reports errors. */
static void recover_early(struct commit *c)
{
	json_t *old = NULL;

	if (!journal_lock(&c->journal, &c->dir, &(struct backoff){}))
		recover(c, &old);
	json_decref(old);
	journal_unlock(&c->journal, &c->dir);
}

/* Names the new shards, and lists new and old ones in the journal. Caller holds the lock. */
static int write_journal(struct commit *c, json_t *old)
{
	const size_t count = c->plan->nr_shards > 1 ? c->plan->nr_shards : 0;
	int ret = count ? choose_generation(c, old) : 0;
	char buf[SHARD_NAME_MAX];
	const char *name;
	json_t *value;

	for (size_t i = 0; !ret && i < count; i++)
		ret = journal_add(&c->journal, &c->dir, file_name(c, i, buf),
				  c->dir.in_place ? NULL : c->tmps[i].name);
	json_object_foreach(old, name, value)
		ret = ret ?: journal_add(&c->journal, &c->dir, name, name);
	return ret ? ret : journal_write(&c->journal, &c->dir);
}

static int begin_commit(struct commit *c)
{
	return lock_dir(c) ?: recover(c, &c->old_shards) ?: write_journal(c, c->old_shards);
}

static int begin_model(struct commit *c, const char *path, bool make)
{
	int ret;

	if (make) {
		c->made = strdup(path);
		if (!c->made)
			return no_memory();
		if (mkdir(path, 0777)) {
			ret = errno == EEXIST ? 0 : fail_errno("make the directory");
			free(c->made);
			c->made = NULL;
			if (ret)
				return ret;
		}
	}
	ret = dir_open(&c->dir, path);
	if (!ret && c->made)
		ret = dir_sync_parent(&c->dir);
	if (!ret)
		ret = stat_old_model(c);
	if (ret)
		return ret;
	/* Without rename the files get their names at once, so the whole save is the commit. */
	if (c->dir.in_place)
		return begin_commit(c);
	if (c->dir.has_journals)
		recover_early(c);
	return 0;
}

static int begin_file(struct commit *c, const char *path)
{
	const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
	char *dir;
	int ret;

	if (path_has_suffix(name, ".safetensors" INDEX_SUFFIX))
		return fail(-EINVAL, "that is the name of an index; name its directory");
	if (strlen(name) > NAME_MAX)
		return fail(-EINVAL, "a file's name has at most %d bytes", NAME_MAX);
	snprintf(c->name, sizeof(c->name), "%s", name);

	dir = slash ? strndup(path, name - path) : strdup(".");
	ret = dir ? dir_open(&c->dir, dir) : no_memory();
	free(dir);
	return ret ? ret : stat_old_file(c, *name ? name : ".", &c->old_weights);
}

int commit_check_path(const char *path)
{
	if (!url_is_url(path))
		return 0;
	return fail(-EOPNOTSUPP, "a URL can only be read; save to a directory and upload that, "
				 "or save to a mount of the store");
}

int commit_begin(struct commit *c, const char *path, enum save_path_kind kind, bool durable,
		 struct save_plan *plan)
{
	struct stat st;
	bool exists = !stat(path, &st);
	bool model = kind == SAVE_TO_DIR ||
		     (kind == SAVE_TO_EITHER &&
		      (exists ? S_ISDIR(st.st_mode) : path_has_suffix(path, "/")));
	int ret;

	*c = (struct commit){ plan, { -1, durable } };
	if (!*path)
		return fail(-EINVAL, "the path is empty");
	if (model && exists && !S_ISDIR(st.st_mode))
		return fail(-EINVAL, "shards need a directory, and this is a file");
	ret = commit_check_path(path) ?: plan_format_headers(plan);
	if (ret)
		return ret;

	c->tmps = new_array(plan->nr_shards, sizeof(*c->tmps));
	if (!c->tmps)
		return no_memory();
	for (size_t i = 0; i < plan->nr_shards; i++)
		c->tmps[i].fd = -1;
	return model ? begin_model(c, path, !exists) : begin_file(c, path);
}

int commit_open_shard(struct commit *c, size_t index)
{
	const struct shard_plan *shard = &c->plan->shards[index];
	struct tmp_file *tmp = &c->tmps[index];
	char name[SHARD_NAME_MAX];
	int ret;

	if (tmp->fd >= 0)
		return tmp->fd;
	ret = tmpfile_open(tmp, &c->dir, file_name(c, index, name), &c->old_weights);
	if (ret)
		return ret;
	/* Only for speed: the writes report a full disk themselves. */
	if (!c->dir.sequential)
		fallocate(tmp->fd, 0, 0, shard->header_size + shard->data_size);
	return tmp->fd;
}

static int finish(struct tmp_file *tmp, const struct dir *dir)
{
	int ret = tmpfile_sync(tmp, dir);

	return ret ? ret : tmpfile_close(tmp, dir);
}

int commit_shard_written(struct commit *c, size_t shard)
{
	if (c->plan->nr_shards <= MOST_KEPT_OPEN && !c->dir.sequential)
		return 0;
	return finish(&c->tmps[shard], &c->dir);
}

/* From here on a reader may need the new files. */
static void keep_all(struct commit *c)
{
	for (size_t i = 0; i < c->plan->nr_shards; i++)
		tmpfile_keep(&c->tmps[i]);
	free(c->made);
	c->made = NULL;
	c->journal.keep = c->journal.shards;
}

static int sync_commit(struct commit *c)
{
	int ret = dir_sync(&c->dir);

	return ret ? fail_in(ret, "the new files are in place, but may not outlast a crash") : 0;
}

static int rename_file(struct commit *c)
{
	int ret = tmpfile_rename(c->tmps, &c->dir, file_name(c, 0, NULL));

	if (ret)
		return ret;
	keep_all(c);
	return sync_commit(c);
}

static int write_index(struct commit *c, struct tmp_file *index)
{
	size_t size;
	char *text;
	int ret = save_format_index(c->plan, c->generation, &text, &size);

	if (!ret)
		ret = tmpfile_open(index, &c->dir, INDEX_NAME, &c->old_index);
	if (!ret)
		ret = io_write(index->fd, text, size, 0);
	free(text);
	return ret ? ret : finish(index, &c->dir);
}

static int rename_index(struct commit *c)
{
	struct tmp_file index = { -1 };
	int ret = write_index(c, &index);

	if (!ret) {
		ret = tmpfile_rename(&index, &c->dir, INDEX_NAME);
		/* On a network file system, a rename can report failure and still have happened. */
		if (!ret || faccessat(c->dir.fd, index.name, F_OK, 0)) {
			tmpfile_keep(&index);
			keep_all(c);
		}
	}
	tmpfile_discard(&index, &c->dir);
	return ret ? ret : sync_commit(c);
}

static int name_shard(struct commit *c, size_t index)
{
	struct tmp_file *tmp = &c->tmps[index];
	char name[SHARD_NAME_MAX];
	int ret = tmpfile_rename(tmp, &c->dir, file_name(c, index, name));

	/* If the rename happened after all, only the journal knows the file's name. */
	if (ret && !dir_has(&c->dir, tmp->name))
		c->journal.keep = true;
	return ret;
}

/*
 * Removes @old, the index or single file that @new supersedes. @new is checked again, since the
 * lock does not exclude another machine if the mount does not share locks.
 */
static int remove_superseded(const struct dir *dir, const char *old, const char *new)
{
	if (!dir_has(dir, new))
		return fail(-EEXIST, "another save has replaced the new checkpoint already");
	if (unlinkat(dir->fd, old, 0))
		return fail_errno("remove it");
	return 0;
}

static int rename_shards(struct commit *c)
{
	int ret = 0;

	for (size_t i = 0; !ret && i < c->plan->nr_shards; i++)
		ret = name_shard(c, i);
	if (!ret)
		ret = dir_sync(&c->dir);
	if (!ret)
		ret = rename_index(c);
	if (ret || !dir_has(&c->dir, SINGLE_NAME))
		return ret;
	ret = remove_superseded(&c->dir, SINGLE_NAME, INDEX_NAME);
	return ret ? fail_in(ret, "the old " SINGLE_NAME " hides the new shards") : sync_commit(c);
}

/* The save has succeeded, so what cannot be removed is left to a later one. */
static void remove_old(struct commit *c)
{
	const char *name;
	json_t *value;

	/* No index may outlast its shards. */
	if (c->plan->nr_shards == 1 && dir_has(&c->dir, INDEX_NAME) &&
	    (remove_superseded(&c->dir, INDEX_NAME, SINGLE_NAME) || dir_sync(&c->dir)))
		return;
	c->journal.keep = false;
	json_object_foreach(c->old_shards, name, value)
		if (unlinkat(c->dir.fd, name, 0) && errno != ENOENT)
			c->journal.keep = true;
}

/* The lock is held until commit_end(), which may have to remove new shards. */
static int replace_model(struct commit *c)
{
	int ret = c->dir.in_place ? 0 : begin_commit(c);

	if (!ret)
		ret = c->plan->nr_shards == 1 ? rename_file(c) : rename_shards(c);
	if (!ret)
		remove_old(c);
	return ret;
}

int commit_finish(struct commit *c)
{
	int ret = 0;

	/* The long waits come first, while a killed process still leaves nothing on disk. */
	for (size_t i = 0; !ret && i < c->plan->nr_shards; i++)
		ret = tmpfile_sync(&c->tmps[i], &c->dir);
	for (size_t i = 0; !ret && i < c->plan->nr_shards; i++)
		ret = tmpfile_close(&c->tmps[i], &c->dir);
	if (ret)
		return ret;
	return c->name[0] ? rename_file(c) : replace_model(c);
}

void commit_end(struct commit *c)
{
	if (!c->plan)
		return;
	for (size_t i = 0; c->tmps && i < c->plan->nr_shards; i++)
		tmpfile_discard(&c->tmps[i], &c->dir);
	if (c->dir.fd >= 0) {
		journal_unlock(&c->journal, &c->dir);
		dir_close(&c->dir);
	}
	json_decref(c->old_shards);
	if (c->made)
		rmdir(c->made);
	free(c->made);
	free(c->tmps);
	*c = (struct commit){};
}
