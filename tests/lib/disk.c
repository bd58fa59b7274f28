// SPDX-License-Identifier: GPL-2.0
#undef _FORTIFY_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#include "disk.h"

#define INDEX "model.safetensors.index.json"
#define MAX_DIRTY 1024

struct disk disk;

/* The files and directories that have changed since their last fsync(). */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ino_t dirty[MAX_DIRTY];
static size_t nr_dirty;

void disk_reset(void)
{
	disk = (struct disk){};
	nr_dirty = 0;
}

bool disk_is_durable(void)
{
	return !disk.hazard && !nr_dirty;
}

enum dirty_op {
	QUERY,
	MARK_DIRTY,
	MARK_CLEAN,
};

/* Queries or changes a file's dirty state. Returns whether it was dirty before. */
static bool track_dirty(int fd, const char *name, enum dirty_op what)
{
	struct stat st;
	size_t at = 0;
	bool was;

	if (fstatat(fd, name, &st, AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW))
		return false;
	pthread_mutex_lock(&lock);
	while (at < nr_dirty && dirty[at] != st.st_ino)
		at++;
	was = at < nr_dirty;
	if (was && what == MARK_CLEAN)
		dirty[at] = dirty[--nr_dirty];
	else if (!was && what == MARK_DIRTY && nr_dirty < MAX_DIRTY)
		dirty[nr_dirty++] = st.st_ino;
	pthread_mutex_unlock(&lock);
	return was;
}

static int fail_with(int err)
{
	errno = err;
	return -1;
}

/* Counts a step. Returns true, with errno set, if the step must fail. */
static bool step(const char *call, size_t size)
{
	if (disk.hook)
		disk.hook(call, size);
	if (++disk.steps != disk.accident_at)
		return false;
	if (disk.accident == DISK_KILL)
		raise(SIGKILL);
	errno = disk.accident == DISK_FULL ? ENOSPC : EIO;
	return true;
}

int openat(int dir, const char *name, int flags, ...)
{
	bool unnamed = (flags & O_TMPFILE) == O_TMPFILE;
	mode_t mode = 0;
	va_list args;

	if (unnamed && disk.lacks & NO_TMPFILE)
		return fail_with(EOPNOTSUPP);
	if (unnamed || flags & O_CREAT) {
		va_start(args, flags);
		mode = va_arg(args, mode_t);
		va_end(args);
		if (step("create", 0))
			return -1;
	}
	return syscall(SYS_openat, dir, name, flags, mode);
}

/* What _FORTIFY_SOURCE makes of openat() if the flags are not constant. */
int fortified_openat(int dir, const char *name, int flags) __asm__("__openat64_2");
int fortified_openat(int dir, const char *name, int flags)
{
	return openat(dir, name, flags, 0);
}

int mkdir(const char *path, mode_t mode)
{
	char parent[4096];

	if (step("mkdir", 0) || mkdirat(AT_FDCWD, path, mode))
		return -1;
	snprintf(parent, sizeof(parent), "%s/..", path);
	track_dirty(AT_FDCWD, parent, MARK_DIRTY);
	return 0;
}

int fallocate(int fd, int mode, off_t offset, off_t size)
{
	if (disk.lacks & NO_FALLOCATE)
		return fail_with(ENOSYS);
	return step("fallocate", 0) ? -1 : syscall(SYS_fallocate, fd, mode, offset, size);
}

int ftruncate(int fd, off_t size)
{
	return disk.lacks & NO_FALLOCATE ? fail_with(ENOSYS) : syscall(SYS_ftruncate, fd, size);
}

/* The library's spool is not on the mount, and is the only file that it opens for reading too. */
static bool is_on_mount(int fd)
{
	return (fcntl(fd, F_GETFL) & O_ACCMODE) == O_WRONLY;
}

ssize_t pwritev(int fd, const struct iovec *iov, int count, off_t offset)
{
	const char *bytes = iov->iov_base;
	size_t size = iov->iov_len;

	if (step("write", size))
		return -1;
	if (is_on_mount(fd)) {
		if (disk.lacks & NO_SEEKING && offset != lseek(fd, 0, SEEK_END))
			return fail_with(EINVAL);
		track_dirty(fd, "", MARK_DIRTY);
	}
	if (disk.most_per_write && disk.steps % 3 == 0)
		return fail_with(EINTR);
	if (disk.most_per_write && size > disk.most_per_write)
		size = disk.most_per_write;
	if (disk.sparse && !bytes[0] && !memcmp(bytes, bytes + 1, size - 1))
		return size;
	return pwrite(fd, bytes, size, offset);
}

int fsync(int fd)
{
	if (step("fsync", 0))
		return -1;
	disk.syncs++;
	track_dirty(fd, "", MARK_CLEAN);
	return 0;
}

int linkat(int from_dir, const char *from, int dir, const char *name, int flags)
{
	if (step("link", 0) || syscall(SYS_linkat, from_dir, from, dir, name, flags))
		return -1;
	track_dirty(dir, name, MARK_DIRTY);
	return 0;
}

int renameat(int from_dir, const char *from, int dir, const char *name)
{
	bool fails;

	if (disk.lacks & NO_RENAME)
		return fail_with(ENOSYS);
	fails = step("rename", 0);
	if (fails && disk.accident != DISK_LOST_REPLY)
		return -1;
	if (*name != '.') {
		if (track_dirty(from_dir, from, QUERY))
			disk.hazard = "a file got its name before its data was durable";
		if (track_dirty(dir, "", MARK_DIRTY) && !strcmp(name, INDEX))
			disk.hazard = "the index got its name before its shards' were durable";
	}
	if (renameat2(from_dir, from, dir, name, 0))
		return -1;
	return fails ? fail_with(EIO) : 0;
}

int unlinkat(int dir, const char *name, int flags)
{
	bool hides = !strcmp(name, INDEX) || !strcmp(name, "model.safetensors");

	if (step("unlink", 0))
		return -1;
	track_dirty(dir, name, MARK_CLEAN);
	if (syscall(SYS_unlinkat, dir, name, flags))
		return -1;
	if (*name != '.' && track_dirty(dir, "", hides ? MARK_DIRTY : QUERY))
		disk.hazard = "an old file went before the commit was durable";
	return 0;
}

int usleep(useconds_t us)
{
	if (!disk.hurried)
		return nanosleep(&(struct timespec){ us / 1000000, us % 1000000 * 1000L }, NULL);
	disk.naps++;
	return 0;
}
