/* SPDX-License-Identifier: GPL-2.0 */
/* A netlink client that stores every message it receives. */
#ifndef TESTS_KMOD_OBSERVER_H
#define TESTS_KMOD_OBSERVER_H

#include <linux/gmm_netlink.h>

#include "util.h"

struct observer {
	struct nl_sock *sock;
	int family;
};

/**
 * struct message - one message, by attribute type
 * @cmd: Its command
 * @present: A bit for each attribute in it
 * @size: Of each payload
 * @value: Of each number
 * @text: Its one string, a name or a label
 */
struct message {
	int cmd;
	uint64_t present;
	int size[GMM_A_MAX + 1];
	uint64_t value[GMM_A_MAX + 1];
	char text[64];
};

/* @at is valid until the next request or wait. @error is 0 or a negative libnl code. */
struct messages {
	const struct message *at;
	size_t count;
	int error;
};

struct observer observer_open(void);
void observer_close(struct observer observer);

/* Sends a request, about one process unless @pid is 0, and gathers the replies. */
struct messages observe(struct observer observer, int cmd, pid_t pid);
/* Gathers the events of one process, or all, until none has come for @quiet_ms. */
struct messages observe_events(struct observer observer, pid_t pid, int quiet_ms);

#endif /* TESTS_KMOD_OBSERVER_H */
