/* SPDX-License-Identifier: MIT */
/* Positioned reads and writes that transfer every byte or fail. */
#ifndef IO_IO_H
#define IO_IO_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/uio.h>

/* As openat(), for reading. Waits for a lease to be broken, but not for a FIFO's writer. */
int io_open(int dir_fd, const char *path);

/* Opens the file @fd again for direct I/O, even if it has no name. Returns as open() does. */
int io_reopen_direct(int fd, int access);

/* Returns a new file without a name in $TMPDIR or /var/tmp, or a negative errno. */
int io_open_spool(const char *reason);

/* Returns whether the next store through any mapping of the file will change its times. */
bool io_write_protect(int fd);

/* Modifies @iov. */
int io_rw(int fd, bool write, struct iovec *iov, int count, uint64_t offset);

static inline int io_read(int fd, void *buf, size_t size, uint64_t offset)
{
	return io_rw(fd, false, &(struct iovec){ buf, size }, 1, offset);
}

static inline int io_write(int fd, const void *buf, size_t size, uint64_t offset)
{
	return io_rw(fd, true, &(struct iovec){ (void *)buf, size }, 1, offset);
}

#endif /* IO_IO_H */
