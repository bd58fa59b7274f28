// SPDX-License-Identifier: MIT
/* Finds out whether a mount, such as one of an object store, can rename and write out of order. */
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "core/error.h"
#include "io/dir.h"
#include "io/io.h"
#include "io/tmpname.h"

/* Object stores report an unsupported call with many errnos. A full or bad disk uses others. */
bool dir_is_refusal(int err)
{
	return err == ENOSYS || err == EOPNOTSUPP || err == EPERM || err == EACCES ||
	       err == EXDEV || err == EINVAL || err == ESPIPE || err == EBADF;
}

/* Closes @fd, since some mounts report the refusal only then. */
static int probe_order(struct dir *dir, int fd)
{
	int ret;

	errno = 0;
	ret = io_write(fd, "", 1, 0) ?: io_write(fd, "", 1, 2);
	if (!ret)
		ret = io_write(fd, "", 1, 1);
	dir->sequential = ret && dir_is_refusal(errno);
	if (close(fd) && !ret) {
		dir->sequential = dir_is_refusal(errno);
		ret = fail_errno("write");
	}
	return dir->sequential ? 0 : ret;
}

static int create(const struct dir *dir, const char *name)
{
	int fd = openat(dir->fd, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);

	return fd < 0 ? fail_errno("create a file in its directory") : fd;
}

/* Closes @fd, and leaves the file under @name. */
static int probe_rename(struct dir *dir, int fd, char name[NAME_MAX + 1])
{
	char other[NAME_MAX + 1];
	int ret = tmpname_create(dir, TMP_SUFFIX, other);

	if (!ret)
		ret = io_write(fd, "", 1, 0);
	close(fd);
	if (ret)
		return ret;
	if (!renameat(dir->fd, name, dir->fd, other))
		snprintf(name, NAME_MAX + 1, "%s", other);
	else if (dir_is_refusal(errno))
		dir->in_place = true;
	else
		return fail_errno("rename a file in its directory");
	return 0;
}

/*
 * Each probe has its own file, because a refused write can delete the file. Each writes a first
 * byte in order, for the reason that dir_close_unwanted() has.
 */
static int probe(struct dir *dir, bool order)
{
	char name[NAME_MAX + 1];
	int ret = tmpname_create(dir, TMP_SUFFIX, name), fd = ret ? ret : create(dir, name);

	if (fd < 0)
		return fd;
	ret = order ? probe_order(dir, fd) : probe_rename(dir, fd, name);
	unlinkat(dir->fd, name, 0);
	return ret;
}

int dir_probe_mount(struct dir *dir)
{
	int ret = probe(dir, false);

	/* A file that is written in order is too short until complete, so readers refuse it. */
	dir->sequential = dir->in_place;
	return ret || dir->sequential ? ret : probe(dir, true);
}
