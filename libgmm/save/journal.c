// SPDX-License-Identifier: MIT
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "checkpoint/checkpoint.h"
#include "io/tmpfile.h"
#include "io/io.h"
#include "save/journal.h"
#include "io/tmpname.h"

/* How long another machine's journal counts as locked where flock() does not say so. */
#define REMOTE_COMMIT_SECONDS 20
#define IDENTITY_MAX 64

static int is_journal(const struct dirent *file)
{
	return is_temporary(file->d_name, JOURNAL_SUFFIX);
}

static int open_other(const struct folder *folder, const char *name)
{
	return openat(folder->fd, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
}

/* @now is by the file system's clock. */
static bool is_locked(const struct folder *folder, const char *name, time_t now)
{
	enum owner_state owner = temporary_owner(folder, name);
	struct stat st;
	bool locked;
	int fd;

	if (owner != OWNER_UNKNOWN)
		return owner == OWNER_ALIVE;
	if (fstatat(folder->fd, name, &st, AT_SYMLINK_NOFOLLOW))
		return errno != ENOENT;
	if (st.st_mtime > now - REMOTE_COMMIT_SECONDS)
		return true;
	fd = open_other(folder, name);
	if (fd < 0)
		return false;
	locked = flock(fd, LOCK_SH | LOCK_NB) && errno == EWOULDBLOCK;
	close(fd);
	return locked;
}

/* Returns 1 if another save has a journal too. */
static int find_contender(const struct journal *journal, const struct folder *folder)
{
	struct dirent **files;
	struct stat own;
	int count, ret = 0;

	if (fstat(journal->fd, &own))
		return fail_errno("lock the folder");
	count = scandirat(folder->fd, ".", &files, is_journal, NULL);
	if (count < 0)
		return fail_errno("list the folder");
	for (int i = 0; i < count; i++) {
		const char *name = files[i]->d_name;

		if (!ret && strcmp(name, journal->name) != 0)
			ret = is_locked(folder, name, own.st_mtime);
		free(files[i]);
	}
	free(files);
	return ret;
}

static int create(struct journal *journal, const struct folder *folder)
{
	int ret = temporary_name(folder, JOURNAL_SUFFIX, journal->name);

	if (ret)
		return ret;
	journal->fd =
		openat(folder->fd, journal->name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
	if (journal->fd < 0) {
		journal->name[0] = '\0';
		return fail_errno("create a file in its folder");
	}
	/* For other machines, if the mount shares locks. */
	flock(journal->fd, LOCK_EX | LOCK_NB);
	return 0;
}

/* Closing alone would not release a lock if the process has forked meanwhile. */
static void release(struct journal *journal, const struct folder *folder)
{
	if (journal->name[0]) {
		flock(journal->fd, LOCK_UN);
		close(journal->fd);
		if (!journal->keep)
			unlinkat(folder->fd, journal->name, 0);
	}
	json_decref(journal->shards);
	*journal = (struct journal){};
}

int journal_lock(struct journal *journal, const struct folder *folder, struct backoff *backoff)
{
	/*
	 * Other programs can delay a commit with this lock. It proves nothing: the mount may lack it,
	 * and its holder may be flock(1) around this very process.
	 */
	int ret = backoff_flock(backoff, folder->fd, LOCK_EX);

	if (ret == -ECANCELED)
		return ret;
	/* Saves that have waited for it together still need time to take turns. */
	backoff->slept_ms = min_u64(backoff->slept_ms, backoff->limit_ms - backoff->limit_ms / 10);
	do {
		ret = create(journal, folder) ?: find_contender(journal, folder);
		if (ret <= 0)
			return ret;
		release(journal, folder);
		ret = backoff_sleep(backoff);
	} while (!ret);
	if (ret != -ETIMEDOUT)
		return ret;
	return fail(-EEXIST,
		    "another save has been committing to this folder for %u s, so nothing was "
		    "changed; resume or end its process, or save to another folder",
		    backoff->limit_ms / 1000);
}

void journal_unlock(struct journal *journal, const struct folder *folder)
{
	release(journal, folder);
	flock(folder->fd, LOCK_UN);
}

/* Tells a file from a later one with its name, and outlasts a rename. False if there is none. */
static bool identify(const struct folder *folder, const char *name, char identity[IDENTITY_MAX])
{
	struct stat st;

	if (fstatat(folder->fd, name, &st, AT_SYMLINK_NOFOLLOW))
		return false;
	snprintf(identity, IDENTITY_MAX, "%lld %lld.%09ld", (long long)st.st_size,
		 (long long)st.st_mtim.tv_sec, st.st_mtim.tv_nsec);
	return true;
}

int journal_add(struct journal *journal, const struct folder *folder, const char *name,
		const char *current)
{
	char identity[IDENTITY_MAX] = "";

	if (current && !identify(folder, current, identity))
		return 0;
	if (!journal->shards)
		journal->shards = json_object();
	if (!journal->shards || json_object_set_new(journal->shards, name, json_string(identity)))
		return no_memory();
	return 0;
}

int journal_write(struct journal *journal, const struct folder *folder)
{
	char *text;
	int ret;

	if (!journal->shards)
		return 0;
	text = json_to_text(journal->shards);
	ret = text ? io_write(journal->fd, text, strlen(text), 0) : no_memory();
	free(text);
	return ret ? ret : draft_sync(&(struct draft){ journal->fd }, folder);
}

/* A journal that is incomplete lists nothing, since its commit had not begun. */
static int read_shards(const struct folder *folder, const char *name, json_t **shards)
{
	int fd = open_other(folder, name), ret;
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

static bool is_listed_file(const struct folder *folder, const char *name, const char *listed)
{
	char identity[IDENTITY_MAX];

	return listed && !strchr(name, '/') && ends_in(name, ".safetensors") &&
	       strcmp(name, SINGLE_NAME) != 0 && identify(folder, name, identity) &&
	       (!*listed || !strcmp(listed, identity));
}

static int recover_one(const struct folder *folder, const char *journal, const json_t *indexed)
{
	json_t *shards = NULL, *identity;
	const char *name;
	bool remains = false;
	int ret = read_shards(folder, journal, &shards);

	/* One that cannot be read, such as another user's, is no reason to fail. */
	if (ret)
		return ret == -ENOMEM ? ret : 0;
	/* The killed save's commit must be durable before the old shards go. */
	ret = shards ? folder_sync(folder) : 0;
	json_object_foreach(shards, name, identity) {
		if (!ret && !json_object_get(indexed, name) &&
		    is_listed_file(folder, name, json_string_value(identity)))
			remains |= unlinkat(folder->fd, name, 0) != 0;
	}
	json_decref(shards);
	if (!ret && !remains)
		unlinkat(folder->fd, journal, 0);
	return ret;
}

int journal_recover(const struct journal *journal, const struct folder *folder,
		    const json_t *indexed)
{
	struct dirent **files;
	int count = scandirat(folder->fd, ".", &files, is_journal, NULL), ret = 0;

	if (count < 0)
		return fail_errno("list the folder");
	for (int i = 0; i < count; i++) {
		const char *name = files[i]->d_name;

		if (!ret && strcmp(name, journal->name) != 0 &&
		    temporary_is_abandoned(folder, name))
			ret = recover_one(folder, name, indexed);
		free(files[i]);
	}
	free(files);
	return ret;
}
