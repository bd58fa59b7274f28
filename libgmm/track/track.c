// SPDX-License-Identifier: MIT
#include <fcntl.h>
#include <linux/capability.h>
#include <poll.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "core/error.h"
#include "track/track.h"

#define DEVICE_NODE "/dev/gmm"
#define DELAY_MS 1

/* Whether an array is aligned and inside the table, after the header as this library knows it. */
static bool fits_in_table(const struct gmm_ioc_info *info, uint64_t offset, uint64_t count,
			  size_t each)
{
	return count && offset >= sizeof(struct gmm_table_header) && !(offset % each) &&
	       offset <= info->table_size && count * each <= info->table_size - offset;
}

static int check_module(int fd, struct gmm_ioc_info *info)
{
	*info = (struct gmm_ioc_info){ .size = sizeof(*info), .abi = GMM_ABI_VERSION };
	if (ioctl(fd, GMM_IOC_INFO, info))
		return fail(-ENODEV, DEVICE_NODE " does not answer as gmm.ko does: %m");
	if (info->abi != GMM_ABI_VERSION)
		return fail(-ENODEV, "gmm.ko has ABI %u and libgmm needs %u; upgrade %s", info->abi,
			    GMM_ABI_VERSION, info->abi > GMM_ABI_VERSION ? "libgmm" : "gmm.ko");
	if (!fits_in_table(info, info->ring_offset, info->ring_entries, sizeof(uint32_t)) ||
	    !fits_in_table(info, info->slots_offset, info->max_ranges, sizeof(uint64_t)))
		return fail(-ENODEV,
			    "gmm.ko describes a table that cannot hold its ring and slots; "
			    "install it again");
	return 0;
}

static int map_table(struct tracker *tracker)
{
	const struct gmm_ioc_info *info = &tracker->info;
	char *table;

	table = mmap(NULL, info->table_size, PROT_READ, MAP_SHARED, tracker->fd, 0);
	if (table == MAP_FAILED)
		return fail(-ENODEV, "cannot map " DEVICE_NODE ": %m");
	tracker->table = table;
	tracker->epoch = (void *)(table + offsetof(struct gmm_table_header, epoch));
	tracker->ring = (void *)(table + info->ring_offset);
	tracker->slots = (void *)(table + info->slots_offset);
	return 0;
}

int track_open(struct tracker *tracker)
{
	int ret;

	tracker->fd = open(DEVICE_NODE, O_RDONLY | O_CLOEXEC);
	if (tracker->fd < 0)
		return fail(-ENODEV, "cannot open " DEVICE_NODE ": %m; %s",
			    errno == ENOENT ? "load gmm.ko" : "check its permissions");
	ret = check_module(tracker->fd, &tracker->info);
	if (!ret)
		ret = map_table(tracker);
	if (ret)
		close(tracker->fd);
	return ret;
}

void track_close(struct tracker *tracker)
{
	if (!tracker->slots)
		return;
	munmap(tracker->table, tracker->info.table_size);
	close(tracker->fd);
}

/* @to must be zeroed. */
static void copy_label(char to[GMM_LABEL_SIZE], const char *label)
{
	if (label)
		memcpy(to, label, strnlen(label, GMM_LABEL_SIZE - 1));
}

void track_relabel(struct tracker *tracker, uint64_t handle, const char *label)
{
	struct gmm_ioc_relabel relabel = { .size = sizeof(relabel), .handle = handle };

	copy_label(relabel.label, label);
	ioctl(tracker->fd, GMM_IOC_RELABEL, &relabel);
}

int track_add(struct tracker *tracker, uint32_t flags, uint64_t addr, uint64_t size,
	      const char *label, uint64_t *handle, uint32_t *range_flags)
{
	struct gmm_ioc_track track = { sizeof(track), flags, addr, size };

	copy_label(track.label, label);
	if (!ioctl(tracker->fd, GMM_IOC_TRACK, &track)) {
		*handle = track.handle;
		*range_flags = track.range_flags;
		return 0;
	}
	switch (errno) {
	case EFAULT:
	case EINVAL:
		return fail(-EFAULT, "part of it is not mapped");
	case ENOSPC:
		return fail(-ENOSPC, "gmm.ko tracks at most %u ranges", tracker->info.max_ranges);
	default:
		return fail_errno("track it with gmm.ko");
	}
}

int track_revalidate(struct tracker *tracker, uint64_t *handle)
{
	struct gmm_ioc_revalidate revalidate = { .size = sizeof(revalidate), .handle = *handle };

	if (ioctl(tracker->fd, GMM_IOC_REVALIDATE, &revalidate))
		return fail_errno("revalidate it with gmm.ko");
	*handle = revalidate.handle;
	/* A newer module may have more reasons for a range to be stale. */
	return revalidate.verdict > GMM_VERDICT_REPLACED ? GMM_VERDICT_REPLACED :
							   (int)revalidate.verdict;
}

void track_release(struct tracker *tracker, uint64_t handle)
{
	struct gmm_ioc_untrack untrack = { .size = sizeof(untrack), .handle = handle };

	ioctl(tracker->fd, GMM_IOC_UNTRACK, &untrack);
}

bool track_wait(struct tracker *tracker, int stop_fd, bool delay)
{
	struct pollfd fds[] = { { stop_fd, POLLIN }, { tracker->fd, POLLIN } };
	uint64_t epoch;

	if (delay)
		poll(fds, 1, DELAY_MS);
	if (poll(fds, ARRAY_SIZE(fds), -1) < 0)
		return true;
	return !fds[0].revents && read(tracker->fd, &epoch, sizeof(epoch)) == sizeof(epoch);
}

bool track_changes(struct tracker *tracker, uint64_t *seen, void (*changed)(void *arg, size_t slot),
		   void *arg)
{
	uint64_t now = load_acquire(tracker->epoch), entries = tracker->info.ring_entries;
	uint64_t at = *seen;

	*seen = now;
	for (; at != now; at++) {
		uint32_t slot = load_acquire(&tracker->ring[at % entries]);

		if (load_acquire(tracker->epoch) - at >= entries)
			return false;
		changed(arg, slot);
	}
	return true;
}

uint64_t track_pin_limit(void)
{
	struct __user_cap_header_struct header = { _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {};
	struct rlimit limit = {};

	getrlimit(RLIMIT_MEMLOCK, &limit);
	if (limit.rlim_cur == RLIM_INFINITY ||
	    (!syscall(SYS_capget, &header, sets) &&
	     (sets[CAP_TO_INDEX(CAP_IPC_LOCK)].effective & CAP_TO_MASK(CAP_IPC_LOCK))))
		return UINT64_MAX;
	return limit.rlim_cur;
}
