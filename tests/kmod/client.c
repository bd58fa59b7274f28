// SPDX-License-Identifier: GPL-2.0
#include <errno.h>
#include <fcntl.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>

#include <kselftest.h>

#include "client.h"

static void __attribute__((constructor)) skip_without_module(void)
{
	if (access(DEVICE, R_OK | W_OK))
		ksft_exit_skip("%s: %s; load gmm.ko\n", DEVICE, strerror(errno));
}

int client_ioctl(const struct client *c, unsigned long number, void *cmd)
{
	return ioctl(c->fd, number, cmd) ? -errno : 0;
}

int client_try_open(struct client *c)
{
	int ret;

	*c = (struct client){ open(DEVICE, O_RDWR), { sizeof(c->info), GMM_ABI_VERSION } };
	if (c->fd < 0)
		return -errno;
	MUST(!client_ioctl(c, GMM_IOC_INFO, &c->info));
	c->table = mmap(NULL, c->info.table_size, PROT_READ, MAP_SHARED, c->fd, 0);
	if (c->table != MAP_FAILED)
		return 0;
	ret = -errno;
	close(c->fd);
	return ret;
}

struct client client_open(void)
{
	struct client c;

	MUST(!client_try_open(&c));
	return c;
}

void client_close(struct client *c)
{
	MUST(!munmap(c->table, c->info.table_size) && !close(c->fd));
}

int client_track(const struct client *c, const void *addr, size_t length, uint32_t flags,
		 struct gmm_ioc_track *out)
{
	*out = (struct gmm_ioc_track){ sizeof(*out), flags, (uintptr_t)addr, length, "test" };
	return client_ioctl(c, GMM_IOC_TRACK, out);
}

int client_untrack(const struct client *c, uint64_t handle)
{
	struct gmm_ioc_untrack cmd = { sizeof(cmd), .handle = handle };

	return client_ioctl(c, GMM_IOC_UNTRACK, &cmd);
}

int client_revalidate(const struct client *c, uint64_t *handle)
{
	struct gmm_ioc_revalidate cmd = { sizeof(cmd), .handle = *handle };
	int ret = client_ioctl(c, GMM_IOC_REVALIDATE, &cmd);

	*handle = cmd.handle;
	return ret ? ret : (int)cmd.verdict;
}

int client_check(const struct client *c, uint64_t *handle)
{
	return client_word(c, *handle) == *handle ? GMM_VERDICT_SAME : client_revalidate(c, handle);
}

static uint64_t track_valid(const struct client *c, const void *addr, size_t length, uint32_t flags)
{
	struct gmm_ioc_track cmd;
	uint64_t handle;

	MUST(!client_track(c, addr, length, flags, &cmd));
	MUST(!(cmd.range_flags & GMM_RANGE_PINNED) == !!flags);
	handle = cmd.handle;
	MUST(client_check(c, &handle) >= 0 && client_word(c, handle) == handle);
	return handle;
}

uint64_t client_pin(const struct client *c, const void *addr, size_t length)
{
	return track_valid(c, addr, length, 0);
}

uint64_t client_watch(const struct client *c, const void *addr, size_t length)
{
	return track_valid(c, addr, length, GMM_TRACK_WATCH);
}

static uint64_t load(const struct client *c, size_t offset)
{
	return __atomic_load_n((const uint64_t *)(c->table + offset), __ATOMIC_ACQUIRE);
}

uint64_t client_word(const struct client *c, uint64_t handle)
{
	return load(c, c->info.slots_offset + GMM_SLOT_INDEX(handle) * sizeof(uint64_t));
}

int client_state(const struct client *c, uint64_t handle)
{
	return GMM_SLOT_STATE(client_word(c, handle));
}

uint64_t client_epoch(const struct client *c)
{
	return load(c, offsetof(struct gmm_table_header, epoch));
}

uint32_t client_ring(const struct client *c, uint64_t n)
{
	const uint32_t *ring = (const uint32_t *)(c->table + c->info.ring_offset);

	return __atomic_load_n(&ring[n % c->info.ring_entries], __ATOMIC_ACQUIRE);
}

long client_figure(const struct client *c, const char *key)
{
	char path[64];

	snprintf(path, sizeof(path), "/proc/self/fdinfo/%d", c->fd);
	return read_number(path, key);
}
