/* SPDX-License-Identifier: MIT */
/*
 * The open contexts of this process. A context's peers are all the others.
 *
 * A reference to a peer keeps gmm_close() from destroying any part of it, so its holder may do what
 * any of the peer's own threads may, and may wait for its streams. The list's lock is never held on
 * return, and nothing is taken under it. A forked child starts with an empty list.
 *
 * Allocations that a pool can serve, cache hits, checks and launches consult the list only for
 * memory that two contexts share.
 */
#ifndef CONTEXT_PEERS_H
#define CONTEXT_PEERS_H

#include "context/context.h"

/* Called once per process. Returns 0 or pthread_atfork()'s error. */
int peers_init(void);
/* Adds a fully initialised context. */
void peers_add(struct gmm *gmm);
/* Removes a context whose streams have finished, and waits for the last reference to it. */
void peers_remove(struct gmm *gmm);

/* Returns a reference to the context with this serial number, or NULL if it was removed. */
struct gmm *peers_get(uint64_t serial);
void peers_put(struct gmm *peer);
/* Drops the reference to @previous, which is NULL at first, and returns one to the next peer. */
struct gmm *peers_next(const struct gmm *gmm, struct gmm *previous);

/* A caller that leaves the loop early owns a reference to @peer. */
#define for_each_peer(peer, gmm) \
	for ((peer) = peers_next(gmm, NULL); (peer); (peer) = peers_next(gmm, peer))

#endif /* CONTEXT_PEERS_H */
