// SPDX-License-Identifier: MIT
/* io_uring's fixed buffers as the cache's resource. A message is written to a memfd. */
#include <err.h>
#include <liburing.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "transport.h"

#define SLOTS 64

static struct io_uring ring;
static atomic_bool slot_used[SLOTS];
static int file;

static int set_slot(uintptr_t slot, void *addr, size_t size)
{
	int ret = io_uring_register_buffers_update_tag(&ring, slot, &(struct iovec){ addr, size },
						       NULL, 1);

	return ret < 0 ? ret : 0;
}

static int register_buffer(void *arg, struct gmm_registration *registration)
{
	for (uintptr_t slot = 0; slot < SLOTS; slot++) {
		int ret;

		if (atomic_exchange(&slot_used[slot], true))
			continue;
		registration->cookie = (void *)slot;
		ret = set_slot(slot, registration->addr, registration->bytes);
		slot_used[slot] = !ret;
		return ret;
	}
	return -ENOSPC;
}

static void deregister_buffer(void *arg, const struct gmm_registration *registration)
{
	set_slot((uintptr_t)registration->cookie, NULL, 0);
	slot_used[(uintptr_t)registration->cookie] = false;
}

static void check(int ret, const char *action)
{
	errno = -ret;
	if (ret < 0)
		err(EXIT_FAILURE, "cannot %s", action);
}

void transport_open(const char *device, struct gmm_rcache_opts *opts)
{
	/* Not IORING_SETUP_SINGLE_ISSUER: the cache's own thread deregisters too. */
	check(io_uring_queue_init(8, &ring, 0), "set up an io_uring");
	check(io_uring_register_buffers(&ring, (struct iovec[SLOTS]){}, SLOTS), "create the slots");
	file = memfd_create("messages", MFD_CLOEXEC);
	check(file < 0 ? -errno : 0, "create a memfd");
	opts->reg = register_buffer;
	opts->dereg = deregister_buffer;
	opts->max_count = SLOTS;
}

const char *transport_send(const char *message, const struct gmm_registration *registration)
{
	static char received[MESSAGE_SIZE];
	struct io_uring_cqe *cqe;

	io_uring_prep_write_fixed(io_uring_get_sqe(&ring), file, message, MESSAGE_SIZE, 0,
				  (int)(uintptr_t)registration->cookie);
	check(io_uring_submit(&ring), "submit a write");
	check(io_uring_wait_cqe(&ring, &cqe), "wait for a write");
	check(cqe->res, "write");
	io_uring_cqe_seen(&ring, cqe);
	if (pread(file, received, MESSAGE_SIZE, 0) != MESSAGE_SIZE)
		errx(EXIT_FAILURE, "the message was cut short");
	return received;
}
