// SPDX-License-Identifier: MIT
/* Probes the page cache, and reads cold data with direct I/O. */
#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <sys/vfs.h>
#include <time.h>
#include <unistd.h>

#include "io/source.h"

/*
 * mincore() reports all of a file as resident to a process that may not write it. A non-blocking
 * read may bring its page in, so each probe picks another page.
 */
enum residency source_file_probe(struct source *s, uint64_t offset, uint64_t size)
{
	const struct file_source *file = source_as_file(s);
	struct iovec iov = { &(char){ 0 }, 1 };
	struct timespec now;
	struct statfs fs;

	clock_gettime(CLOCK_MONOTONIC, &now);
	if (preadv2(file->fd, &iov, 1, offset + hash_u64(now.tv_nsec) % size, RWF_NOWAIT) >= 0)
		return RESIDENCY_WARM;
	if (errno == EAGAIN)
		return RESIDENCY_COLD;
	return !fstatfs(file->fd, &fs) && fs.f_type == TMPFS_MAGIC ? RESIDENCY_WARM :
								     RESIDENCY_UNKNOWN;
}

/* Reopens the open file, even if its name now refers to another. */
static int reopen_direct(const struct file_source *file)
{
	char path[32];

	snprintf(path, sizeof(path), "/proc/self/fd/%d", file->fd);
	return open(path, O_RDONLY | O_DIRECT | O_CLOEXEC);
}

/* A real error recurs in the buffered read that follows, which reports it. */
bool source_file_read_direct(struct source *s, char *buf, uint64_t offset, size_t need)
{
	struct file_source *file = source_as_file(s);
	size_t size = align_up(need, DIRECT_ALIGN), done = 0;
	int fd = file->no_direct ? -1 : reopen_direct(file);

	while (fd >= 0 && done < need && done % DIRECT_ALIGN == 0) {
		ssize_t got =
			preadv(fd, &(struct iovec){ buf + done, size - done }, 1, offset + done);

		if (got > 0)
			done += got;
		else if (!got || errno != EINTR)
			break;
	}
	if (fd >= 0)
		close(fd);
	if (done < need)
		file->no_direct = true;
	return done >= need;
}
