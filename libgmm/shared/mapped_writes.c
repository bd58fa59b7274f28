// SPDX-License-Identifier: MIT
/*
 * Makes stores through a mapping of a source file visible to the shared cache.
 *
 * Such a store updates the file's times only if it faults. On a disk, writing a page back
 * write-protects it in every mapping, so after a sync the next store does fault. A file system in
 * memory never writes back, and maps a page writable even for a read. There the contents have to be
 * compared, by their checksum.
 */
#include <fcntl.h>
#include <linux/fiemap.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <sys/ioctl.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "core/workers.h"
#include "io/io.h"
#include "shared/shared.h"

#define SUM_STEP (4 * MIB)
#define SUM_PIECE (32 * KIB)

/* Returns whether the next store to the file will change its times. */
static bool write_protect(int fd)
{
	struct fiemap extents = { .fm_length = 1, .fm_flags = FIEMAP_FLAG_SYNC };
	struct statfs fs;

	if (fstatfs(fd, &fs))
		return false;
	switch ((uint32_t)fs.f_type) {
	case HUGETLBFS_MAGIC:
	case RAMFS_MAGIC:
	case TMPFS_MAGIC:
		return false;
	case OVERLAYFS_SUPER_MAGIC:
		/* Its layer may be in memory, and has no extents then. A volatile one skips fsync. */
		return !ioctl(fd, FS_IOC_FIEMAP, &extents);
	default:
		/* A read-only file system may have no fsync. */
		return !TEMP_FAILURE_RETRY(fdatasync(fd)) || errno == EINVAL || errno == EROFS;
	}
}

bool shared_write_protect(const struct gmm_checkpoint *checkpoint)
{
	int fd = io_open(AT_FDCWD, checkpoint->path);
	bool all = fd >= 0 && write_protect(fd);

	if (fd >= 0)
		close(fd);
	for (size_t i = 0; all && i < checkpoint->nr_shards; i++)
		all = write_protect(source_as_file(checkpoint->shards[i].source)->fd);
	return all;
}

struct file_sum {
	int fd;
	uint64_t size;
	_Atomic uint64_t sum;
};

static int sum_step(void *arg, size_t step)
{
	struct file_sum *file = arg;
	uint64_t end = min_u64((step + 1) * SUM_STEP, file->size), sum = step;
	char piece[SUM_PIECE];

	for (uint64_t at = step * SUM_STEP; at < end; at += SUM_PIECE) {
		size_t size = min_u64(SUM_PIECE, end - at);
		int ret = io_read(file->fd, piece, size, at);

		if (ret)
			return ret;
		sum = checksum((uint64_t[]){ sum, checksum(piece, size) }, 2 * sizeof(sum));
	}
	file->sum += sum;
	return 0;
}

int shared_sum_file(struct workers *workers, const char *path, uint64_t size, uint64_t *sum)
{
	struct file_sum file = { io_open(AT_FDCWD, path), size };
	int ret;

	if (file.fd < 0)
		return fail_errno("open");
	ret = workers_run(workers, div_up(size, SUM_STEP), sum_step, &file);
	close(file.fd);
	*sum = checksum((uint64_t[]){ *sum, file.sum }, 2 * sizeof(*sum));
	return ret;
}
