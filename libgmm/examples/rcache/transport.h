/* SPDX-License-Identifier: MIT */
/* What main.c needs of io_uring.c or verbs.c. Their functions exit on an error. */
#ifndef TRANSPORT_H
#define TRANSPORT_H

#include <libgmm.h>

#define MESSAGE_SIZE ((size_t)64 << 10)

/* Sets the callbacks and the limits in @opts. @device may be NULL. */
void transport_open(const char *device, struct gmm_rcache_opts *opts);
/* Sends a message that is inside @registration, and returns what has arrived. */
const char *transport_send(const char *message, const struct gmm_registration *registration);

#endif /* TRANSPORT_H */
