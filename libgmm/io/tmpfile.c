// SPDX-License-Identifier: MIT
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "core/error.h"
#include "io/tmpfile.h"
#include "io/tmpname.h"

#define PROC_PATH_MAX 32

static const char *proc_path(int fd, char path[PROC_PATH_MAX])
{
	snprintf(path, PROC_PATH_MAX, "/proc/self/fd/%d", fd);
	return path;
}

/* Without privilege, an O_TMPFILE can be linked only through /proc. */
static int open_unnamed(const struct dir *dir, mode_t mode)
{
	int fd = openat(dir->fd, ".", O_WRONLY | O_TMPFILE | O_CLOEXEC, mode);

	if (fd >= 0 && access(proc_path(fd, (char[PROC_PATH_MAX]){}), F_OK)) {
		close(fd);
		return -1;
	}
	return fd;
}

static int open_named(struct tmp_file *tmp, const struct dir *dir, const char *name, mode_t mode)
{
	char temporary[NAME_MAX + 1];

	if (!dir->in_place) {
		int ret = tmpname_create(dir, TMP_SUFFIX, temporary);

		if (ret)
			return ret;
		name = temporary;
	}
	tmp->fd = openat(dir->fd, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
	if (tmp->fd < 0)
		return fail_errno("create a file in its directory");
	snprintf(tmp->name, sizeof(tmp->name), "%s", name);
	return 0;
}

/* Copies the owner and the mode, as far as the process and the file system allow. */
static void copy_owner_and_mode(int fd, const struct stat *like)
{
	mode_t mode = like->st_mode & 0777;

	/* Do not pass the old group's permissions to another group. */
	if (fchown(fd, like->st_uid, like->st_gid) && fchown(fd, -1, like->st_gid) &&
	    errno == EPERM)
		mode &= ~S_IRWXG | (mode & S_IRWXO) << 3;
	fchmod(fd, mode);
}

int tmpfile_open(struct tmp_file *tmp, const struct dir *dir, const char *name,
		 const struct stat *like)
{
	mode_t mode = like->st_mode ? 0600 : 0666;
	int ret;

	tmp->fd = dir->sequential ? -1 : open_unnamed(dir, mode);
	ret = tmp->fd < 0 ? open_named(tmp, dir, name, mode) : 0;
	if (!ret && like->st_mode)
		copy_owner_and_mode(tmp->fd, like);
	return ret;
}

int tmpfile_sync(const struct tmp_file *tmp, const struct dir *dir)
{
	if (tmp->fd < 0 || !dir->durable || !TEMP_FAILURE_RETRY(fsync(tmp->fd)))
		return 0;
	/* A mount without fsync has stored the file when close() returns. */
	return errno == EINVAL || errno == ENOSYS || errno == EOPNOTSUPP ? 0 : fail_errno("write");
}

static int give_name(struct tmp_file *tmp, const struct dir *dir)
{
	char name[NAME_MAX + 1];
	int ret = tmpname_create(dir, TMP_SUFFIX, name);

	if (ret)
		return ret;
	if (linkat(AT_FDCWD, proc_path(tmp->fd, (char[PROC_PATH_MAX]){}), dir->fd, name,
		   AT_SYMLINK_FOLLOW))
		return fail_errno("name the new file");
	snprintf(tmp->name, sizeof(tmp->name), "%s", name);
	/* Its link count has changed, which a sync of the directory need not cover. */
	return tmpfile_sync(tmp, dir);
}

int tmpfile_close(struct tmp_file *tmp, const struct dir *dir)
{
	int ret;

	if (tmp->fd < 0)
		return 0;
	ret = tmp->name[0] ? 0 : give_name(tmp, dir);
	if (close(tmp->fd) && !ret)
		ret = fail_errno("write");
	tmp->fd = -1;
	return ret;
}

int tmpfile_rename(struct tmp_file *tmp, const struct dir *dir, const char *name)
{
	if (dir->in_place)
		return 0;
	if (renameat(dir->fd, tmp->name, dir->fd, name))
		return fail_errno("move the new file into place");
	snprintf(tmp->name, sizeof(tmp->name), "%s", name);
	return 0;
}

void tmpfile_discard(struct tmp_file *tmp, const struct dir *dir)
{
	if (tmp->fd >= 0)
		dir_close_unwanted(dir, tmp->fd);
	if (tmp->name[0])
		unlinkat(dir->fd, tmp->name, 0);
	*tmp = (struct tmp_file){ -1 };
}
