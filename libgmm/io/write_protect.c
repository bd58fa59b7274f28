// SPDX-License-Identifier: MIT
/*
 * A store through a mapping updates the file's times only if it faults. On a disk, writing a page
 * back write-protects it in every mapping, so after a sync the next store does fault. A file system
 * in memory never writes back, and maps a page writable even for a read.
 */
#include <errno.h>
#include <linux/fiemap.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <sys/ioctl.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "io/io.h"

bool io_write_protect(int fd)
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
		/*
		 * Its layer may be in memory, and has no extents then. A volatile one skips fsync.
		 */
		return !ioctl(fd, FS_IOC_FIEMAP, &extents);
	default:
		/* A read-only file system may have no fsync. */
		return !TEMP_FAILURE_RETRY(fdatasync(fd)) || errno == EINVAL || errno == EROFS;
	}
}
