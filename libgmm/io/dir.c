// SPDX-License-Identifier: MIT
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/error.h"
#include "io/dir.h"
#include "io/tmpname.h"

int dir_open(struct dir *dir, const char *path)
{
	int ret;

	dir->fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (dir->fd < 0)
		return fail_errno("open its directory");

	ret = tmpname_begin(dir);
	if (!ret) {
		/* This comes first, since files left by killed saves may be filling the disk. */
		tmpname_sweep(dir);
		/* Probe now, since a streaming writer cannot get its data a second time. */
		ret = dir_probe_mount(dir);
	}
	if (ret)
		dir_close(dir);
	return ret;
}

void dir_close(struct dir *dir)
{
	tmpname_end(dir);
	close(dir->fd);
	dir->fd = -1;
}

static int sync_names(int fd)
{
	if (!TEMP_FAILURE_RETRY(fsync(fd)) || dir_is_refusal(errno))
		return 0;
	return fail_errno("make the directory durable");
}

int dir_sync(const struct dir *dir)
{
	return dir->durable ? sync_names(dir->fd) : 0;
}

int dir_sync_parent(const struct dir *dir)
{
	int fd, ret;

	if (!dir->durable)
		return 0;
	fd = openat(dir->fd, "..", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (fd < 0)
		return errno == EACCES ? 0 : fail_errno("open the directory above");
	ret = sync_names(fd);
	close(fd);
	return ret;
}

bool dir_has(const struct dir *dir, const char *name)
{
	struct stat st;

	return !fstatat(dir->fd, name, &st, AT_SYMLINK_NOFOLLOW) || errno != ENOENT;
}

void dir_close_unwanted(const struct dir *dir, int fd)
{
	struct stat st;

	/* Not io_write(), whose failure would replace the message of the one being cleaned up. */
	if (dir->sequential && !fstat(fd, &st) && !st.st_size)
		(void)!write(fd, " ", 1);
	close(fd);
}
