// SPDX-License-Identifier: MIT
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/error.h"
#include "io/dir.h"
#include "io/io.h"
#include "io/tmpname.h"

/* Object stores have many words for "not here". A full or failing disk has others. */
static bool is_refusal(int err)
{
	return err == ENOSYS || err == EOPNOTSUPP || err == EPERM || err == EACCES ||
	       err == EXDEV || err == EINVAL || err == ESPIPE || err == EBADF;
}

/* Closes @fd, since some mounts object only then. */
static int probe_order(struct folder *folder, int fd)
{
	int ret;

	errno = 0;
	ret = io_write(fd, "", 1, 1);
	if (!ret)
		ret = io_write(fd, "", 1, 0);
	folder->sequential = ret && is_refusal(errno);
	if (close(fd) && !ret) {
		folder->sequential = is_refusal(errno);
		ret = fail_errno("write");
	}
	return folder->sequential ? 0 : ret;
}

static int create(const struct folder *folder, const char *name)
{
	int fd = openat(folder->fd, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);

	return fd < 0 ? fail_errno("create a file in its folder") : fd;
}

/* Closes @fd, and leaves the file under @name. */
static int probe_rename(struct folder *folder, int fd, char name[NAME_MAX + 1])
{
	char other[NAME_MAX + 1];
	int ret = temporary_name(folder, DRAFT_SUFFIX, other);

	close(fd);
	if (ret)
		return ret;
	if (!renameat(folder->fd, name, folder->fd, other))
		snprintf(name, NAME_MAX + 1, "%s", other);
	else if (is_refusal(errno))
		folder->in_place = true;
	else
		return fail_errno("rename a file in its folder");
	return 0;
}

/* With a file for each question, because a refused write can take the file along. */
static int probe(struct folder *folder, bool order)
{
	char name[NAME_MAX + 1];
	int ret = temporary_name(folder, DRAFT_SUFFIX, name), fd = ret ? ret : create(folder, name);

	if (fd < 0)
		return fd;
	ret = order ? probe_order(folder, fd) : probe_rename(folder, fd, name);
	unlinkat(folder->fd, name, 0);
	return ret;
}

int folder_open(struct folder *folder, const char *path)
{
	int ret;

	folder->fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (folder->fd < 0)
		return fail_errno("open its folder");

	ret = temporary_begin(folder);
	if (!ret) {
		/* First, since what killed saves have left may be what fills the disk. */
		temporary_sweep(folder);
		/* Asked beforehand, since a writer cannot have its data a second time. */
		ret = probe(folder, false);
	}
	/* A file that is written in order is short until it is whole, so readers refuse it. */
	folder->sequential = folder->in_place;
	if (!ret && !folder->sequential)
		ret = probe(folder, true);
	if (ret)
		folder_close(folder);
	return ret;
}

void folder_close(struct folder *folder)
{
	temporary_end(folder);
	close(folder->fd);
	folder->fd = -1;
}

static int sync_names(int fd)
{
	if (!TEMP_FAILURE_RETRY(fsync(fd)) || is_refusal(errno))
		return 0;
	return fail_errno("make the folder durable");
}

int folder_sync(const struct folder *folder)
{
	return folder->durable ? sync_names(folder->fd) : 0;
}

int folder_sync_parent(const struct folder *folder)
{
	int fd, ret;

	if (!folder->durable)
		return 0;
	fd = openat(folder->fd, "..", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (fd < 0)
		return errno == EACCES ? 0 : fail_errno("open the folder above");
	ret = sync_names(fd);
	close(fd);
	return ret;
}

bool folder_has(const struct folder *folder, const char *name)
{
	struct stat st;

	return !fstatat(folder->fd, name, &st, AT_SYMLINK_NOFOLLOW) || errno != ENOENT;
}
