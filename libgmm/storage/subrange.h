/* SPDX-License-Identifier: MIT */
/*
 * A sub-range is an adoption inside owned storage, its parent, which may belong to any context. It
 * has the parent's version and dies with it. Whatever uses a sub-range holds its parent too, but
 * an unused sub-range does not, or a freed parent's memory would have to wait for it.
 *
 * Each context indexes its own live sub-ranges, and a parent has no list of them. So invalidating
 * a parent takes the contexts' observer locks one after another, never two at once. Until that has
 * reached a context, the graphs there still hold the parent, so its memory is not reused.
 *
 * A parent with a sub-range in another context is shared. Holding it keeps the pools, the streams
 * and the tracker of its context alive, since gmm_close() waits for the last such hold.
 */
#ifndef STORAGE_SUBRANGE_H
#define STORAGE_SUBRANGE_H

#include "storage/storage.h"

/* The bytes that gmm_adopt() was given. */
struct adopt_key {
	uint64_t start, end;
	uint32_t flags; /* enum gmm_adopt_flags, and ADOPT_* */
	uint64_t identity; /* of device memory */
};

#define ADOPT_ON_DEVICE (1U << 7)
/* It is on another GPU. Such an id exists only within gmm_copy_peer(). */
#define ADOPT_ON_PEER (1U << 6)

/* Adopts bytes that overlap a pool of any context. Returns 1 if they overlap none. */
int subrange_adopt(struct gmm *gmm, const struct adopt_key *key, struct storage_labels *labels,
		   gmm_id *out);
/* Returns a live sub-range in @gmm that contains @addr, or 0. */
gmm_id subrange_find(struct gmm *gmm, const void *addr);
/* Invalidates the sub-ranges in @gmm of a dead, held parent. Caller holds gmm.observer_lock. */
void subrange_invalidate_all(struct gmm *gmm, const struct storage *parent);

/* Storage that maps a file or a device entry. It is the parent of what is adopted in it too. */
struct mapped_range {
	struct span node; /* in gmm.mapped */
	gmm_id id;
	struct mapping *mapping; /* of a file */
};

/* Publishes a slot that has its range, place, flags, backing, handle and @mapped set. */
gmm_id subrange_publish_mapped(struct gmm *gmm, struct storage *s, struct storage_labels *labels);
/* Implements backing_ops.unlink for such storage. */
void subrange_unlink_mapped(struct storage *s);

/*
 * Returns whether the range overlaps a pool, or starts in mapped storage. If so, sets *@id to the
 * storage at @addr, which may be stale or 0.
 */
bool subrange_find_parent(struct gmm *gmm, const void *addr, size_t size, gmm_id *id);

#endif /* STORAGE_SUBRANGE_H */
