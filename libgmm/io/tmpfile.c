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

/* Without privilege, only /proc can give such a file a name. */
static int open_unnamed(const struct folder *folder, mode_t mode)
{
	int fd = openat(folder->fd, ".", O_WRONLY | O_TMPFILE | O_CLOEXEC, mode);

	if (fd >= 0 && access(proc_path(fd, (char[PROC_PATH_MAX]){}), F_OK)) {
		close(fd);
		return -1;
	}
	return fd;
}

static int open_named(struct draft *draft, const struct folder *folder, const char *name,
		      mode_t mode)
{
	char temporary[NAME_MAX + 1];

	if (!folder->in_place) {
		int ret = temporary_name(folder, DRAFT_SUFFIX, temporary);

		if (ret)
			return ret;
		name = temporary;
	}
	draft->fd = openat(folder->fd, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
	if (draft->fd < 0)
		return fail_errno("create a file in its folder");
	snprintf(draft->name, sizeof(draft->name), "%s", name);
	return 0;
}

/* As far as the process may, and the file system has such things. */
static void take_after(int fd, const struct stat *like)
{
	mode_t mode = like->st_mode & 0777;

	/* What the old group was allowed is not meant for another. */
	if (fchown(fd, like->st_uid, like->st_gid) && fchown(fd, -1, like->st_gid) &&
	    errno == EPERM)
		mode &= ~S_IRWXG | (mode & S_IRWXO) << 3;
	fchmod(fd, mode);
}

int draft_open(struct draft *draft, const struct folder *folder, const char *name,
	       const struct stat *like)
{
	mode_t mode = like->st_mode ? 0600 : 0666;
	int ret;

	draft->fd = folder->sequential ? -1 : open_unnamed(folder, mode);
	ret = draft->fd < 0 ? open_named(draft, folder, name, mode) : 0;
	if (!ret && like->st_mode)
		take_after(draft->fd, like);
	return ret;
}

int draft_sync(const struct draft *draft, const struct folder *folder)
{
	if (draft->fd < 0 || !folder->durable || !TEMP_FAILURE_RETRY(fsync(draft->fd)))
		return 0;
	/* A mount without fsync has stored the file when close() returns. */
	return errno == EINVAL || errno == ENOSYS || errno == EOPNOTSUPP ? 0 : fail_errno("write");
}

static int give_name(struct draft *draft, const struct folder *folder)
{
	char name[NAME_MAX + 1];
	int ret = temporary_name(folder, DRAFT_SUFFIX, name);

	if (ret)
		return ret;
	if (linkat(AT_FDCWD, proc_path(draft->fd, (char[PROC_PATH_MAX]){}), folder->fd, name,
		   AT_SYMLINK_FOLLOW))
		return fail_errno("name the new file");
	snprintf(draft->name, sizeof(draft->name), "%s", name);
	/* Its link count has changed, which syncing the folder need not cover. */
	return draft_sync(draft, folder);
}

int draft_close(struct draft *draft, const struct folder *folder)
{
	int ret;

	if (draft->fd < 0)
		return 0;
	ret = draft->name[0] ? 0 : give_name(draft, folder);
	if (close(draft->fd) && !ret)
		ret = fail_errno("write");
	draft->fd = -1;
	return ret;
}

int draft_rename(struct draft *draft, const struct folder *folder, const char *name)
{
	if (folder->in_place)
		return 0;
	if (renameat(folder->fd, draft->name, folder->fd, name))
		return fail_errno("move the new file into place");
	snprintf(draft->name, sizeof(draft->name), "%s", name);
	return 0;
}

void draft_discard(struct draft *draft, const struct folder *folder)
{
	if (draft->fd >= 0)
		close(draft->fd);
	if (draft->name[0])
		unlinkat(folder->fd, draft->name, 0);
	*draft = (struct draft){ -1 };
}
