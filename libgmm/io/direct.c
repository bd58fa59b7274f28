// SPDX-License-Identifier: MIT
/* Tells cold data from warm, and reads it with direct I/O. */
#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <sys/vfs.h>
#include <time.h>
#include <unistd.h>

#include "load/worker.h"

/*
 * mincore() would say that all of a file is resident to whoever may not write it.
 * A read that does not wait may fetch its page, so it picks another one each time.
 */
enum warmth probe_warmth(const struct shard *shard, uint64_t start, uint64_t size)
{
	struct iovec iov = { &(char){ 0 }, 1 };
	struct timespec now;
	struct statfs fs;

	if (shard->fd < 0)
		return WARM;
	clock_gettime(CLOCK_MONOTONIC, &now);
	if (preadv2(shard->fd, &iov, 1, start + hash_u64(now.tv_nsec) % size, RWF_NOWAIT) >= 0)
		return WARM;
	if (errno == EAGAIN)
		return COLD;
	return !fstatfs(shard->fd, &fs) && fs.f_type == TMPFS_MAGIC ? WARM : UNKNOWN;
}

/* The file that is open, whatever its name leads to by now. */
static int reopen_direct(const struct shard *shard)
{
	char path[32];

	snprintf(path, sizeof(path), "/proc/self/fd/%d", shard->fd);
	return open(path, O_RDONLY | O_DIRECT | O_CLOEXEC);
}

/* A real error comes again in the ordinary read that follows, and is worded there. */
bool read_direct(struct shard *shard, char *buf, uint64_t start, size_t need)
{
	size_t size = align_up(need, DIRECT_ALIGN), done = 0;
	int fd = shard->no_direct ? -1 : reopen_direct(shard);

	while (fd >= 0 && done < need && done % DIRECT_ALIGN == 0) {
		ssize_t got =
			preadv(fd, &(struct iovec){ buf + done, size - done }, 1, start + done);

		if (got > 0)
			done += got;
		else if (!got || errno != EINTR)
			break;
	}
	if (fd >= 0)
		close(fd);
	if (done < need)
		shard->no_direct = true;
	return done >= need;
}
