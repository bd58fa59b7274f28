// SPDX-License-Identifier: MIT
/* Probes the page cache, and reads cold data with direct I/O. */
#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "core/limits.h"
#include "io/io.h"
#include "io/source.h"

/* No folio is this large, so none that holds a file's last byte reaches this far past it. */
#define PAST_ANY_FOLIO (1024 * MIB)

static enum residency page_residency(int fd, uint64_t offset)
{
	void *page = mmap(NULL, 1, PROT_READ, MAP_SHARED, fd, align_down(offset, page_size()));
	unsigned char resident;
	int ret;

	if (page == MAP_FAILED)
		return RESIDENCY_UNKNOWN;
	ret = mincore(page, 1, &resident);
	munmap(page, 1);
	if (ret)
		return RESIDENCY_UNKNOWN;
	return resident & 1 ? RESIDENCY_WARM : RESIDENCY_COLD;
}

/* To a process that may not write a file, mincore() reports every page, even past its end. */
static enum residency mapped_residency(const struct file_source *file, uint64_t offset)
{
	enum residency residency = page_residency(file->fd, offset);

	if (residency == RESIDENCY_WARM &&
	    page_residency(file->fd, file->base.size + PAST_ANY_FOLIO) != RESIDENCY_COLD)
		return RESIDENCY_UNKNOWN;
	return residency;
}

/*
 * A non-blocking read may bring its page in, so each probe picks another page. overlayfs, NFS and
 * FUSE have no such reads.
 */
enum residency source_file_probe(struct source *s, uint64_t offset, uint64_t size)
{
	const struct file_source *file = to_file_source(s);
	struct iovec iov = { &(char){ 0 }, 1 };
	struct timespec now;

	if (file->in_memory)
		return RESIDENCY_WARM;
	clock_gettime(CLOCK_MONOTONIC, &now);
	offset += hash_u64(now.tv_nsec) % size;
	if (s->sequential)
		return mapped_residency(file, offset);
	if (preadv2(file->fd, &iov, 1, offset, RWF_NOWAIT) >= 0)
		return RESIDENCY_WARM;
	return errno == EAGAIN ? RESIDENCY_COLD : mapped_residency(file, offset);
}

/* The descriptor is shared, and closed when idle, since a checkpoint can have many shards. */
int source_file_get_direct(struct source *s)
{
	struct file_source *file = to_file_source(s);
	int fd = -1;

	pthread_mutex_lock(&file->direct_lock);
	if (!file->no_direct) {
		if (!file->direct_users)
			file->direct_fd = io_reopen_direct(file->fd, O_RDONLY);
		fd = file->direct_fd;
		file->direct_users += fd >= 0;
		file->no_direct = fd < 0 && errno != EMFILE;
	}
	pthread_mutex_unlock(&file->direct_lock);
	return fd;
}

void source_file_put_direct(struct source *s, bool refused)
{
	struct file_source *file = to_file_source(s);

	pthread_mutex_lock(&file->direct_lock);
	file->no_direct |= refused;
	if (!--file->direct_users)
		close(file->direct_fd);
	pthread_mutex_unlock(&file->direct_lock);
}

bool source_read_direct(int fd, struct iovec *iov, int count, uint64_t offset, size_t need)
{
	for (size_t done = 0; done < need;) {
		ssize_t got = done % DIRECT_ALIGN ? 0 : preadv(fd, iov, count, offset + done);

		if (got < 0 && errno == EINTR)
			continue;
		if (got <= 0)
			return false;
		done += got;
		for (; count > 1 && (size_t)got >= iov->iov_len; iov++, count--)
			got -= (ssize_t)iov->iov_len;
		iov->iov_base = (char *)iov->iov_base + got;
		iov->iov_len -= got;
	}
	return true;
}
