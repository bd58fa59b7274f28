/* SPDX-License-Identifier: MIT */
/*
 * A *child* is an adoption inside owned storage, its *parent*, which may belong to any context.
 * It has the parent's version and dies with it. Whatever holds a child holds its parent too, but
 * an idle child does not, or a freed parent's memory would wait for it.
 *
 * Each context indexes its own live children, and a parent has no list of them. So a death takes
 * the observer locks of the contexts one after another, and never two at once. Until it has
 * reached a context, the graphs there still hold the parent, whose memory is not reused.
 *
 * A parent with a child in another context is *shared*. Holding it keeps the pools, the streams
 * and the tracker of its context, since gmm_close() waits for the last such hold.
 */
#ifndef STORAGE_SUBRANGE_H
#define STORAGE_SUBRANGE_H

#include "adopt/regcache.h"

/* Adopts bytes that overlap a pool of any context. Returns 1 if they overlap none. */
int subrange_adopt(struct gmm *gmm, const struct region_key *key, struct notes *labels, gmm_id *out);
/* A live child in @gmm that has @addr, or 0. */
gmm_id subrange_find(struct gmm *gmm, const void *addr);

/* Under gmm.observer_lock. Kills the children in @gmm of a parent that is dead and held. */
void subrange_invalidate_all(struct gmm *gmm, const struct storage *parent);

/* For gmm_close(). Frees the shared storage of @gmm, and waits until no context holds any. */
void shared_storage_free(struct gmm *gmm);

#endif /* STORAGE_SUBRANGE_H */
