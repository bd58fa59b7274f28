/* SPDX-License-Identifier: MIT */
/* Asynchronous reads through io_uring. A ring belongs to one thread. */
#ifndef IO_RING_H
#define IO_RING_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/uio.h>

struct io_ring;

struct io_request {
	bool pending;
	int result; /* the bytes read, or a negative errno */
};

/* Returns NULL if the kernel refuses, as a container's often does. */
struct io_ring *io_ring_create(unsigned int depth);
/* No request may be pending. @ring may be NULL. */
void io_ring_destroy(struct io_ring *ring);

/* @request, @iov and its memory must stay valid until io_ring_wait(), which reports any error. */
void io_ring_read(struct io_ring *ring, struct io_request *request, int fd, const struct iovec *iov,
		  int count, uint64_t offset);
/* Returns the request's result. */
int io_ring_wait(struct io_ring *ring, struct io_request *request);

#endif /* IO_RING_H */
