// SPDX-License-Identifier: MIT
#include "core/error.h"
#include "io/io.h"

int io_move(int fd, bool write, struct iovec *iov, int count, uint64_t offset)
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
