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

/* A function that returns int returns 0 or a negative errno, unless noted otherwise. */
int client_try_open(struct client *c);
int client_ioctl(const struct client *c, unsigned long number, void *cmd);
int client_track(const struct client *c, const void *addr, size_t length, uint32_t flags,
		 struct gmm_ioc_track *out);
int client_untrack(const struct client *c, uint64_t handle);

/* Returns an enum gmm_verdict or a negative errno. */
int client_revalidate(const struct client *c, uint64_t *handle);
/* Like client_revalidate(), but makes no ioctl if the table shows that @handle is valid. */
int client_check(const struct client *c, uint64_t *handle);

/* The functions below exit on failure. */

struct client client_open(void);
void client_close(struct client *c);
/* Returns the handle of a valid, pinned range. */
uint64_t client_pin(const struct client *c, const void *addr, size_t length);
/* Returns the handle of a valid, watched range. */
uint64_t client_watch(const struct client *c, const void *addr, size_t length);

uint64_t client_word(const struct client *c, uint64_t handle);
int client_state(const struct client *c, uint64_t handle);
uint64_t client_epoch(const struct client *c);
/* Returns the slot that change number @n affected. */
uint32_t client_ring(const struct client *c, uint64_t n);
/* Returns a counter from the fd's fdinfo. */
long client_figure(const struct client *c, const char *key);

#endif /* TESTS_KMOD_CLIENT_H */
