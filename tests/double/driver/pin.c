// SPDX-License-Identifier: GPL-2.0
/*
 * An io_uring fixed buffer is a long-term pin like the driver's own: I/O on it reaches
 * the pages that were there when it was registered. A copy therefore goes through a
 * pipe, which never blocks because it is emptied after each write.
 */
#include <errno.h>
#include <fcntl.h>
#include <linux/io_uring.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include "memory.h"

/* The kernel's limits on a ring's fixed buffers. */
#define SLOTS (1U << 14)
#define SLOT_SIZE (1UL << 30)

#define PIPE_SIZE (256 << 10)

struct pin {
	uintptr_t start;
	size_t count;
	uint16_t slots[]; /* one for each SLOT_SIZE bytes */
};

/* The ring has one entry, and one request in flight at a time. */
static struct {
	int fd;
	struct io_uring_params params;
	char *queues;
	struct io_uring_sqe *sqe;
	int pipe[2];
	size_t pipe_size;
	uint16_t free_slots[SLOTS];
	size_t free_count;
} ring;

static int ring_register(unsigned int opcode, const void *arg, unsigned int count)
{
	return syscall(SYS_io_uring_register, ring.fd, opcode, arg, count) < 0 ? -errno : 0;
}

static void *ring_map(size_t size, off_t offset)
{
	void *map = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, ring.fd, offset);

	if (map == MAP_FAILED)
		die("cannot map an io_uring: %m");
	return map;
}

/* If the kernel refuses io_uring or its buffers, the ring is left with no slots. */
static void ring_create(void)
{
	struct io_uring_params *params = &ring.params;
	struct iovec *empty;
	int err;

	ring.fd = (int)syscall(SYS_io_uring_setup, 1, params);
	if (ring.fd < 0)
		return;
	empty = xcalloc(SLOTS * sizeof(*empty));
	err = ring_register(IORING_REGISTER_BUFFERS, empty, SLOTS);
	free(empty);
	if (err) {
		close(ring.fd);
		return;
	}

	/* Every kernel that takes empty slots maps both queues at once. */
	ring.queues = ring_map(
		MAX(params->sq_off.array + sizeof(uint32_t),
		    params->cq_off.cqes + params->cq_entries * sizeof(struct io_uring_cqe)),
		IORING_OFF_SQ_RING);
	ring.sqe = ring_map(sizeof(*ring.sqe), IORING_OFF_SQES);

	if (pipe2(ring.pipe, O_CLOEXEC | O_NONBLOCK))
		die("pipe2: %m");
	fcntl(ring.pipe[1], F_SETPIPE_SZ, PIPE_SIZE);
	ring.pipe_size = (size_t)fcntl(ring.pipe[1], F_GETPIPE_SZ);

	for (unsigned int slot = SLOTS; slot--;)
		ring.free_slots[ring.free_count++] = (uint16_t)slot;
}

static uint32_t *ring_word(uint32_t offset)
{
	return (uint32_t *)(ring.queues + offset);
}

/* Runs the request in ring.sqe, and returns as read() does. */
static ssize_t ring_run(void)
{
	const struct io_cqring_offsets *cq = &ring.params.cq_off;
	const struct io_uring_cqe *cqes = (void *)ring_word(cq->cqes);
	uint32_t head = *ring_word(cq->head);
	int result;

	__atomic_fetch_add(ring_word(ring.params.sq_off.tail), 1, __ATOMIC_RELEASE);
	while (__atomic_load_n(ring_word(cq->tail), __ATOMIC_ACQUIRE) == head)
		if (syscall(SYS_io_uring_enter, ring.fd, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0) <
			    0 &&
		    errno != EINTR)
			die("io_uring_enter: %m");
	result = cqes[head & *ring_word(cq->ring_mask)].res;
	__atomic_store_n(ring_word(cq->head), head + 1, __ATOMIC_RELEASE);
	if (result < 0)
		errno = -result;
	return result;
}

static int slot_set(uint16_t slot, uintptr_t start, size_t size)
{
	struct iovec buffer = { (void *)start, size };
	struct io_uring_rsrc_update2 update = {
		.offset = slot,
		.data = (uintptr_t)&buffer,
		.nr = 1,
	};

	return ring_register(IORING_REGISTER_BUFFERS_UPDATE, &update, sizeof(update));
}

/* Returns -EFAULT if the kernel does not allow these pages to be pinned for writing at all. */
int pin_create(uintptr_t start, uintptr_t end, struct pin **out)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	size_t count = howmany(end - start, SLOT_SIZE);
	struct pin *pin;

	pthread_once(&once, ring_create);
	if (count > ring.free_count)
		return -ENOSPC;

	pin = xcalloc(sizeof(*pin) + count * sizeof(*pin->slots));
	pin->start = start;
	for (uintptr_t at = start; at < end; at += SLOT_SIZE) {
		int err = slot_set(ring.free_slots[ring.free_count - 1], at,
				   MIN(end - at, SLOT_SIZE));

		if (err) {
			pin_destroy(pin);
			return err;
		}
		pin->slots[pin->count++] = ring.free_slots[--ring.free_count];
	}
	*out = pin;
	return 0;
}

void pin_destroy(struct pin *pin)
{
	for (size_t i = 0; i < pin->count; i++) {
		if (slot_set(pin->slots[i], 0, 0))
			die("cannot drop a pin: %m");
		ring.free_slots[ring.free_count++] = pin->slots[i];
	}
	free(pin);
}

/* Moves some of @size bytes into the pipe or out of it, and returns how many. */
static size_t transfer(const struct pin *pin, uintptr_t address, size_t size, bool into_pipe)
{
	int fd = ring.pipe[into_pipe];
	ssize_t done;

	if (pin) {
		size_t offset = address - pin->start;

		*ring.sqe = (struct io_uring_sqe){
			.opcode = into_pipe ? IORING_OP_WRITE_FIXED : IORING_OP_READ_FIXED,
			.fd = fd,
			.addr = address,
			.len = (uint32_t)MIN(size, SLOT_SIZE - offset % SLOT_SIZE),
			.buf_index = pin->slots[offset / SLOT_SIZE],
		};
		done = ring_run();
	} else if (into_pipe) {
		done = write(fd, (void *)address, size);
	} else {
		done = read(fd, (void *)address, size);
	}
	if (done <= 0)
		die("cannot copy at %p: %m", (void *)address);
	return (size_t)done;
}

/* An operand without a pin is accessed through its address. At least one has a pin. */
void pin_copy(const struct pin *to_pin, uintptr_t to, const struct pin *from_pin, uintptr_t from,
	      size_t size)
{
	size_t sent = 0, received = 0;

	while (sent < size) {
		sent += transfer(from_pin, from + sent, MIN(size - sent, ring.pipe_size), true);
		while (received < sent)
			received += transfer(to_pin, to + received, sent - received, false);
	}
}
