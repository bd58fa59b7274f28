/* SPDX-License-Identifier: MIT */
/* Positioned reads and writes that move every byte or fail. */
#ifndef IO_IO_H
#define IO_IO_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/uio.h>

/* Uses @iov up. */
int io_move(int fd, bool write, struct iovec *iov, int count, uint64_t offset);

static inline int io_read(int fd, void *buf, size_t size, uint64_t offset)
{
	return io_move(fd, false, &(struct iovec){ buf, size }, 1, offset);
}

static inline int io_write(int fd, const void *buf, size_t size, uint64_t offset)
{
	return io_move(fd, true, &(struct iovec){ (void *)buf, size }, 1, offset);
}

#endif /* IO_IO_H */
