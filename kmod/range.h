/* SPDX-License-Identifier: GPL-2.0 */
#ifndef GMM_RANGE_H
#define GMM_RANGE_H

#include <linux/mmu_notifier.h>
#include <linux/mutex.h>
#include <linux/refcount.h>

#include <linux/gmm_netlink.h>

#include "context.h"

/* The addresses from @start up to @end. All zeros is the empty span. */
struct gmm_span {
	unsigned long start;
	unsigned long end;
};

/**
 * struct gmm_range - tracked addresses
 * @notifier: Hears of every change to their page tables
 * @ctx: The owner, which outlives the range
 * @span: The addresses, in whole pages
 * @flags: enum gmm_range_flags
 * @refs: One each for the slot, the reaper and every ioctl under way
 * @label: For observers. Changes under the context's lock, and not once it is stale.
 * @slot: The word in the table; NULL until the range is published
 * @handle: What the process calls the range
 * @touched: Covers every event since the range was last valid
 * @state: Mirrors the word, which outlives the range and serves the next one
 * @cause: Why it is stale, if it is
 * @pin: NULL if it is watched or detached
 * @detach_lock: Makes the second caller of gmm_range_detach() wait for the first
 * @attached: @notifier is inserted. Guarded by @detach_lock.
 * @stale_node: In the context's list for the reaper
 *
 * The context's lock guards the fields from @slot to @pin.
 */
struct gmm_range {
	struct mmu_interval_notifier notifier;
	struct gmm_context *ctx;
	struct gmm_span span;
	u32 flags;
	refcount_t refs;
	char label[GMM_LABEL_SIZE];

	u64 *slot;
	u64 handle;
	struct gmm_span touched;
	enum gmm_slot_state state;
	enum gmm_cause cause;
	struct gmm_pin *pin;

	struct mutex detach_lock; /* outside the context's lock; never taken by a callback */
	bool attached;
	struct llist_node stale_node;
};

static inline unsigned long gmm_range_length(const struct gmm_range *range)
{
	return range->span.end - range->span.start;
}

int gmm_range_track(struct gmm_context *ctx, struct gmm_span span, struct gmm_ioc_track *cmd);
int gmm_range_revalidate(struct gmm_context *ctx, u64 *handle);
int gmm_range_relabel(struct gmm_context *ctx, u64 handle, const char *label);
int gmm_range_untrack(struct gmm_context *ctx, u64 handle);
void gmm_range_detach(struct gmm_range *range);
void gmm_range_put(struct gmm_range *range);

#endif /* GMM_RANGE_H */
