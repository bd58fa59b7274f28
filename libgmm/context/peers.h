/* SPDX-License-Identifier: MIT */
/*
 * The open contexts of this process. A context's *peers* are all the others.
 *
 * A reference to a peer keeps gmm_close() from destroying any part of it, so its holder may
 * do what any of the peer's own threads may, and may wait for its streams. The list's lock is
 * never held on return, and nothing is taken under it. A forked child starts with an empty list.
 */
#ifndef CONTEXT_PEERS_H
#define CONTEXT_PEERS_H

#include "context/context.h"

int peers_init(void);
/* Takes a context that is complete. */
void peers_add(struct gmm *gmm);
/* Returns when nobody has a reference. The context's streams have finished their work. */
void peers_remove(struct gmm *gmm);

/* A reference to the context with this serial number, or NULL if it has been removed. */
struct gmm *peers_get(uint64_t serial);
void peers_put(struct gmm *peer);
/* Trades the reference to @previous, which is NULL at first, for one to the next peer. */
struct gmm *peers_next(const struct gmm *gmm, struct gmm *previous);

/* Whoever leaves the loop early has a reference to @peer. */
#define for_each_peer(peer, gmm) \
	for ((peer) = peers_next(gmm, NULL); (peer); (peer) = peers_next(gmm, peer))

#endif /* CONTEXT_PEERS_H */
