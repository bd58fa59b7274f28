// SPDX-License-Identifier: MIT
#include <errno.h>
#include <liburing.h>
#include <stdlib.h>
#include <unistd.h>

#include "io/ring.h"

struct io_ring {
	struct io_uring uring;
	/* An entry was not accepted. It is still queued, so nothing more may be submitted. */
	bool stuck;
};

struct io_ring *io_ring_create(unsigned int depth)
{
	struct io_ring *ring = calloc(1, sizeof(*ring));

	if (ring && io_uring_queue_init(depth, &ring->uring, 0)) {
		free(ring);
		return NULL;
	}
	return ring;
}

void io_ring_destroy(struct io_ring *ring)
{
	if (ring)
		io_uring_queue_exit(&ring->uring);
	free(ring);
}

void io_ring_read(struct io_ring *ring, struct io_request *request, int fd, const struct iovec *iov,
		  int count, uint64_t offset)
{
	struct io_uring_sqe *sqe = ring->stuck ? NULL : io_uring_get_sqe(&ring->uring);

	*request = (struct io_request){ .result = -EAGAIN };
	if (!sqe)
		return;
	io_uring_prep_readv(sqe, fd, iov, count, offset);
	io_uring_sqe_set_data(sqe, request);
	request->pending = io_uring_submit(&ring->uring) == 1;
	ring->stuck = !request->pending;
}

/* Cannot give up, since the kernel writes to the request's memory until it completes. */
int io_ring_wait(struct io_ring *ring, struct io_request *request)
{
	while (request->pending) {
		struct io_request *done;
		struct io_uring_cqe *cqe;

		if (io_uring_wait_cqe(&ring->uring, &cqe)) {
			usleep(100);
			continue;
		}
		done = io_uring_cqe_get_data(cqe);
		*done = (struct io_request){ .result = cqe->res };
		io_uring_cqe_seen(&ring->uring, cqe);
	}
	return request->result;
}
