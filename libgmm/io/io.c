// SPDX-License-Identifier: MIT
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/error.h"
#include "io/io.h"

int io_rw(int fd, bool write, struct iovec *iov, int count, uint64_t offset)
{
	size_t done = 0;

	for (;;) {
		ssize_t moved;

		for (; count && done >= iov->iov_len; iov++, count--)
			done -= iov->iov_len;
		if (!count)
			return 0;
		iov->iov_base = (char *)iov->iov_base + done;
		iov->iov_len -= done;

		moved = write ? pwritev(fd, iov, count, offset) : preadv(fd, iov, count, offset);
		if (moved < 0 && errno != EINTR)
			return fail_errno(write ? "write" : "read");
		if (!moved)
			return write ? fail(-EIO, "the file system takes no more bytes") :
				       fail(-EBADMSG, "the file shrank while it was being read");
		done = moved < 0 ? 0 : moved;
		offset += done;
	}
}

int io_open(int dir_fd, const char *path)
{
	struct stat st;
	const bool regular = !fstatat(dir_fd, path, &st, 0) && S_ISREG(st.st_mode);

	/* Without O_NONBLOCK a FIFO would hang here, and with it a leased file is refused. */
	return openat(dir_fd, path, O_RDONLY | O_CLOEXEC | (regular ? 0 : O_NONBLOCK));
}

int io_open_spool(const char *reason)
{
	const char *dir = secure_getenv("TMPDIR");
	char *path;
	int fd;

	if (!dir || !*dir)
		dir = "/var/tmp";
	if (asprintf(&path, "%s/gmm-spool.XXXXXX", dir) < 0)
		return no_memory();
	fd = mkostemp(path, O_CLOEXEC);
	if (fd < 0) {
		fd = fail_errno("create a file");
		error_prefix("%s through %s ($TMPDIR)", reason, dir);
	} else {
		unlink(path);
	}
	free(path);
	return fd;
}

int io_reopen_direct(int fd, int access)
{
	char path[32];

	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	return open(path, access | O_DIRECT | O_CLOEXEC);
}
