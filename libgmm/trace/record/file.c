// SPDX-License-Identifier: MIT
/*
 * Each node is a write(). A buffer would lose the nodes just before a crash, and a
 * mapping would turn a full disk or a truncated file into SIGBUS.
 */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/error.h"
#include "trace/record/file.h"

static int lock_and_truncate(int fd)
{
	struct stat st;

	if (fstat(fd, &st))
		return fail_errno("stat it");
	/* A pipe could block the program, or kill it with SIGPIPE. */
	if (!S_ISREG(st.st_mode))
		return fail(-EINVAL, "it is not a regular file");
	/* Record anyway on a file system that has no locks. */
	if (flock(fd, LOCK_EX | LOCK_NB) && errno == EWOULDBLOCK)
		return fail(-EEXIST, "another process is recording to it");
	return st.st_size && ftruncate(fd, 0) ? fail_errno("truncate it") : 0;
}

int record_file_open(struct record_file *file, const char *path)
{
	int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | O_NOCTTY | O_NONBLOCK, 0666);
	int ret = fd < 0 ? fail_errno("create it") : lock_and_truncate(fd);
	struct rlimit limit;

	if (ret) {
		if (fd >= 0)
			close(fd);
		return fail_in(ret, "%s", path);
	}
	file->fd = fd;
	file->size = 0;
	file->limit = getrlimit(RLIMIT_FSIZE, &limit) ? UINT64_MAX : limit.rlim_cur;
	snprintf(file->path, sizeof(file->path), "%s", path);
	return 0;
}

/* Opens @name, with the text from @at to @rest replaced by @dot and the pid. */
static int open_with_pid(struct record_file *file, const char *name, const char *at,
			 const char *dot, const char *rest)
{
	char *path;
	int ret;

	if (asprintf(&path, "%.*s%s%d%s", (int)(at - name), name, dot, getpid(), rest) < 0)
		return no_memory();
	ret = record_file_open(file, path);
	free(path);
	return ret;
}

int record_file_open_shared(struct record_file *file, const char *name, bool add_pid)
{
	const char *at = strstr(name, "%p");
	int ret;

	if (at)
		return open_with_pid(file, name, at, "", at + 2);
	ret = add_pid ? -EEXIST : record_file_open(file, name);
	if (ret != -EEXIST)
		return ret;
	at = strrchr(basename(name), '.') ?: strchr(name, '\0');
	return open_with_pid(file, name, at, ".", at);
}

int record_file_append(struct record_file *file, const char *bytes, size_t size)
{
	/* Going past RLIMIT_FSIZE would raise SIGXFSZ. */
	if (size > file->limit - file->size)
		return EFBIG;
	while (size) {
		ssize_t done = pwrite(file->fd, bytes, size, file->size);

		if (done < 0 && errno == EINTR)
			continue;
		if (done <= 0)
			return done ? errno : EIO;
		file->size += done;
		bytes += done;
		size -= done;
	}
	return 0;
}

int record_file_close(struct record_file *file)
{
	/* A child that has just been forked may still share the lock. */
	flock(file->fd, LOCK_UN);
	return close(file->fd) ? errno : 0;
}
