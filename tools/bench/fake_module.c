// SPDX-License-Identifier: MIT
/*
 * A hit only reads the module's table, and timings in a guest are meaningless. So this file
 * interposes open(), mmap() and ioctl() to make /dev/gmm a table in ordinary memory. No range in it
 * ever changes.
 */
#undef _FORTIFY_SOURCE
#include <fcntl.h>
#include <stdarg.h>
#include <stdbool.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/select.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <linux/gmm.h>

#include "track.h"

#define SLOTS (1 << 20)

static struct {
	struct gmm_table_header header;
	uint32_t ring[2];
	uint64_t slots[SLOTS];
} table __attribute__((aligned(65536)));

/* All that open it share the table. */
static bool is_device[FD_SETSIZE];
_Atomic unsigned long fake_module_ioctls;

int open(const char *path, int flags, ...)
{
	va_list args;
	mode_t mode;

	if (!strcmp(path, "/dev/gmm")) {
		int fd = eventfd(0, EFD_CLOEXEC);

		is_device[(unsigned int)fd % FD_SETSIZE] = true;
		return fd;
	}
	va_start(args, flags);
	mode = flags & O_CREAT ? va_arg(args, mode_t) : 0;
	va_end(args);
	return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

void *mmap(void *addr, size_t size, int prot, int flags, int fd, off_t offset)
{
	if (is_device[(unsigned int)fd % FD_SETSIZE])
		return &table;
	return (void *)syscall(SYS_mmap, addr, size, prot, flags, fd, offset);
}

static void handle_ioctl(unsigned long request, void *arg)
{
	struct gmm_ioc_track *track = arg;
	struct gmm_ioc_info *info = arg;
	static uint64_t next;

	if (request == GMM_IOC_INFO) {
		info->abi = GMM_ABI_VERSION;
		info->max_ranges = SLOTS;
		info->ring_entries = 2;
		info->table_size = sizeof(table);
		info->ring_offset = offsetof(typeof(table), ring);
		info->slots_offset = offsetof(typeof(table), slots);
	} else if (request == GMM_IOC_TRACK) {
		track->handle = (1 << GMM_SLOT_INDEX_BITS | next) << GMM_SLOT_STATE_BITS;
		track->range_flags = GMM_RANGE_PINNED;
		table.slots[next++ % SLOTS] = track->handle;
	}
}

int ioctl(int fd, unsigned long request, ...)
{
	va_list args;
	void *arg;

	va_start(args, request);
	arg = va_arg(args, void *);
	va_end(args);
	if (!is_device[(unsigned int)fd % FD_SETSIZE])
		return syscall(SYS_ioctl, fd, request, arg);
	fake_module_ioctls++;
	handle_ioctl(request, arg);
	return 0;
}
