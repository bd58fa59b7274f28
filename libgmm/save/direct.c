// SPDX-License-Identifier: MIT
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>

#include "save/direct.h"
#include "core/limits.h"
#include "io/io.h"
#include "io/source.h"

/* A smaller file gains little, and is better left in the page cache. */
#define MIN_DIRECT (128 * MIB)

/*
 * ext4 and XFS run direct writes to allocated blocks in parallel. Others serialise them, or flush
 * the file whenever a buffered write comes between.
 */
static bool writes_in_parallel(int fd, uint64_t end)
{
	struct statfs fs;
	struct stat st;

	return !fstatfs(fd, &fs) &&
	       (fs.f_type == EXT4_SUPER_MAGIC || fs.f_type == XFS_SUPER_MAGIC) && !fstat(fd, &st) &&
	       (uint64_t)st.st_size >= end;
}

void save_direct_open(struct save_direct *direct, int fd, uint64_t offset, uint64_t size)
{
	*direct = (struct save_direct){ -1, max_u64(DIRECT_ALIGN, page_size()) };
	if (fd >= 0 && size >= MIN_DIRECT && offset % DIRECT_ALIGN == 0 &&
	    writes_in_parallel(fd, offset + size))
		direct->fd = io_reopen_direct(fd, O_WRONLY);
}

void save_direct_close(struct save_direct *direct)
{
	if (direct->fd >= 0)
		close(direct->fd);
}

/*
 * The pages at both ends are shared with other writes, so they go through the page cache, and no
 * page is written in both ways. A real error recurs in the buffered write, which reports it.
 */
int save_direct_write(struct save_direct *direct, int fd, const char *data, size_t size,
		      uint64_t offset)
{
	const size_t head = min_u64(size, -offset % direct->align);
	const size_t body = align_down(size - head, direct->align);

	if (direct->refused || io_write(direct->fd, data + head, body, offset + head)) {
		direct->refused = true;
		return io_write(fd, data, size, offset);
	}
	return io_write(fd, data, head, offset) ?:
		       io_write(fd, data + head + body, size - head - body, offset + head + body);
}
