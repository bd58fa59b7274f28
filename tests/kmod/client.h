/* SPDX-License-Identifier: GPL-2.0 */
/* The raw uapi, thinly wrapped. A program that links this skips itself without /dev/gmm. */
#ifndef TESTS_KMOD_CLIENT_H
#define TESTS_KMOD_CLIENT_H

#include <linux/gmm.h>

#include "util.h"

#define DEVICE "/dev/gmm"

struct client {
	int fd;
	struct gmm_ioc_info info;
	char *table;
};

/* These return 0 or a negative errno. */
int client_try_open(struct client *c);
int client_ioctl(const struct client *c, unsigned long number, void *cmd);
int client_track(const struct client *c, const void *addr, size_t length, uint32_t flags,
		 struct gmm_ioc_track *out);
int client_untrack(const struct client *c, uint64_t handle);

/* These return an enum gmm_verdict or a negative errno. A check looks at the table first. */
int client_revalidate(const struct client *c, uint64_t *handle);
int client_check(const struct client *c, uint64_t *handle);

/* These must succeed. The last two return the handle of a range that is now valid. */
struct client client_open(void);
void client_close(struct client *c);
uint64_t client_pin(const struct client *c, const void *addr, size_t length);
uint64_t client_watch(const struct client *c, const void *addr, size_t length);

uint64_t client_word(const struct client *c, uint64_t handle);
int client_state(const struct client *c, uint64_t handle);
uint64_t client_epoch(const struct client *c);
/* The slot that change number @n was in. */
uint32_t client_ring(const struct client *c, uint64_t n);
/* A figure from the fd's fdinfo. */
long client_figure(const struct client *c, const char *key);

#endif /* TESTS_KMOD_CLIENT_H */
