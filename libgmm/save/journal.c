// SPDX-License-Identifier: MIT
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "checkpoint/entry.h"
#include "io/path.h"
#include "io/tmpfile.h"
#include "io/io.h"
#include "save/journal.h"
#include "io/tmpname.h"

/* How long another machine's journal counts as locked if flock() does not show a lock. */
#define REMOTE_COMMIT_SECONDS 20
#define IDENTITY_MAX 64

static int is_journal(const struct dirent *file)
{
	return tmpname_matches(file->d_name, JOURNAL_SUFFIX);
}

static int open_other(const struct dir *dir, const char *name)
{
	return openat(dir->fd, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
}

/* @now is by the file system's clock. */
static bool is_locked(const struct dir *dir, const char *name, time_t now)
{
	enum owner_state owner = tmpname_owner(dir, name);
	struct stat st;
	bool locked;
	int fd;

	if (owner != OWNER_UNKNOWN)
		return owner == OWNER_ALIVE;
	if (fstatat(dir->fd, name, &st, AT_SYMLINK_NOFOLLOW))
		return errno != ENOENT;
	if (st.st_mtime > now - REMOTE_COMMIT_SECONDS)
		return true;
	fd = open_other(dir, name);
	if (fd < 0)
		return false;
	locked = flock(fd, LOCK_SH | LOCK_NB) && errno == EWOULDBLOCK;
	close(fd);
	return locked;
}

/* Returns 1 if another save has a journal too. */
static int find_contender(const struct journal *journal, const struct dir *dir)
{
	struct dirent **files;
	struct stat own;
	int count, ret = 0;

	if (fstat(journal->fd, &own))
		return fail_errno("lock the directory");
	count = scandirat(dir->fd, ".", &files, is_journal, NULL);
	if (count < 0)
		return fail_errno("list the directory");
	for (int i = 0; i < count; i++) {
		const char *name = files[i]->d_name;

		if (!ret && strcmp(name, journal->name) != 0)
			ret = is_locked(dir, name, own.st_mtime);
		free(files[i]);
	}
	free(files);
	return ret;
}

static int create(struct journal *journal, const struct dir *dir)
{
	int ret = tmpname_create(dir, JOURNAL_SUFFIX, journal->name);

	if (ret)
		return ret;
	journal->fd = openat(dir->fd, journal->name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
	if (journal->fd < 0) {
		journal->name[0] = '\0';
		return fail_errno("create a file in its directory");
	}
	/* For other machines, if the mount shares locks. */
	flock(journal->fd, LOCK_EX | LOCK_NB);
	return 0;
}

/* Closing alone would not release a lock if the process has forked meanwhile. */
static void release(struct journal *journal, const struct dir *dir)
{
	if (journal->name[0]) {
		flock(journal->fd, LOCK_UN);
		if (journal->keep) {
			close(journal->fd);
		} else {
			dir_close_unwanted(dir, journal->fd);
			unlinkat(dir->fd, journal->name, 0);
		}
	}
	json_decref(journal->shards);
	*journal = (struct journal){};
}

int journal_lock(struct journal *journal, const struct dir *dir, struct backoff *backoff)
{
	/*
	 * Other programs can delay a commit with this lock. It does not exclude other saves: the
	 * mount may not support it, and its holder may be flock(1) around this very process.
	 */
	int ret = backoff_flock(backoff, dir->fd, LOCK_EX);

	if (ret == -ECANCELED)
		return ret;
	/* Saves that have waited for it together still need time to take turns. */
	backoff->slept_ms = min_u64(backoff->slept_ms, backoff->limit_ms - backoff->limit_ms / 10);
	do {
		ret = create(journal, dir) ?: find_contender(journal, dir);
		if (ret <= 0)
			return ret;
		release(journal, dir);
		ret = backoff_sleep(backoff);
	} while (!ret);
	if (ret != -ETIMEDOUT)
		return ret;
	return fail(-EEXIST,
		    "another save has been committing to this directory for %u s, so nothing was "
		    "changed; resume or end its process, or save to another directory",
		    backoff->limit_ms / 1000);
}

void journal_unlock(struct journal *journal, const struct dir *dir)
{
	release(journal, dir);
	flock(dir->fd, LOCK_UN);
}

/* Makes an identity that survives a rename, but not a replacement. False if there is no file. */
static bool identify(const struct dir *dir, const char *name, char identity[IDENTITY_MAX])
{
	struct stat st;

	if (fstatat(dir->fd, name, &st, AT_SYMLINK_NOFOLLOW))
		return false;
	snprintf(identity, IDENTITY_MAX, "%lld %lld.%09ld", (long long)st.st_size,
		 (long long)st.st_mtim.tv_sec, st.st_mtim.tv_nsec);
	return true;
}

int journal_add(struct journal *journal, const struct dir *dir, const char *name,
		const char *current)
{
	char identity[IDENTITY_MAX] = "";

	if (current && !identify(dir, current, identity))
		return 0;
	if (!journal->shards)
		journal->shards = json_object();
	if (!journal->shards || json_object_set_new(journal->shards, name, json_string(identity)))
		return no_memory();
	return 0;
}

int journal_write(struct journal *journal, const struct dir *dir)
{
	char *text;
	int ret;

	if (!journal->shards)
		return 0;
	text = json_to_text(journal->shards);
	ret = text ? io_write(journal->fd, text, strlen(text), 0) : no_memory();
	free(text);
	return ret ? ret : tmpfile_sync(&(struct tmp_file){ journal->fd }, dir);
}

/* An incomplete journal lists nothing, since its commit had not begun. */
static int read_shards(const struct dir *dir, const char *name, json_t **shards)
{
	int fd = open_other(dir, name), ret;
	char *text = NULL;
	struct stat st;

	if (fd < 0)
		return fail_errno("open");
	ret = fstat(fd, &st) ? fail_errno("stat") : 0;
	if (!ret && st.st_size && st.st_size <= INDEX_MAX) {
		text = malloc(st.st_size);
		ret = text ? io_read(fd, text, st.st_size, 0) : no_memory();
		if (!ret)
			ret = json_parse("journal", text, st.st_size, 0, shards);
	}
	free(text);
	close(fd);
	return ret == -EBADMSG ? 0 : ret;
}

static bool is_listed_file(const struct dir *dir, const char *name, const char *listed)
{
	char identity[IDENTITY_MAX];

	return listed && !strchr(name, '/') && path_has_suffix(name, ".safetensors") &&
	       strcmp(name, SINGLE_NAME) != 0 && identify(dir, name, identity) &&
	       (!*listed || !strcmp(listed, identity));
}

static int recover_one(const struct dir *dir, const char *journal, const json_t *indexed)
{
	json_t *shards = NULL, *identity;
	const char *name;
	bool remains = false;
	int ret = read_shards(dir, journal, &shards);

	/* An unreadable journal, such as another user's, is no reason to fail. */
	if (ret)
		return ret == -ENOMEM ? ret : 0;
	/* The killed save's commit must be durable before the old shards are removed. */
	ret = shards ? dir_sync(dir) : 0;
	json_object_foreach(shards, name, identity) {
		if (!ret && !json_object_get(indexed, name) &&
		    is_listed_file(dir, name, json_string_value(identity)))
			remains |= unlinkat(dir->fd, name, 0) != 0;
	}
	json_decref(shards);
	if (!ret && !remains)
		unlinkat(dir->fd, journal, 0);
	return ret;
}

int journal_recover(const struct journal *journal, const struct dir *dir, const json_t *indexed)
{
	struct dirent **files;
	int count = scandirat(dir->fd, ".", &files, is_journal, NULL), ret = 0;

	if (count < 0)
		return fail_errno("list the directory");
	for (int i = 0; i < count; i++) {
		const char *name = files[i]->d_name;

		if (!ret && strcmp(name, journal->name) != 0 && tmpname_is_abandoned(dir, name))
			ret = recover_one(dir, name, indexed);
		free(files[i]);
	}
	free(files);
	return ret;
}
