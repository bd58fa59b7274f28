// SPDX-License-Identifier: GPL-2.0
/*
 * The state machine of a range.
 *
 *	valid   --unmap, exit------------------> stale
 *	valid   --any other change-------------> suspect
 *	suspect --unmap, exit------------------> stale
 *	suspect --revalidate, the same pages---> valid
 *	suspect --revalidate, another page-----> stale
 *	suspect --revalidate, no pin-----------> valid, under a new generation
 *	any     --untrack----------------------> free
 *
 * The invariant: a slot leaves the valid state before the page tables change,
 * and returns to it only if no event came after the look that justified it.
 *
 * Nothing here retries. KSM alone can raise thousands of events a second, so a
 * loop that waits for a quiet moment must either spin or give up and call a
 * good range stale. One pass answers the caller; a collision only decides that
 * the slot stays suspect for the next one.
 */
#include <linux/slab.h>

#include "pin.h"
#include "range.h"

#define CREATE_TRACE_POINTS
#include "trace.h"

/* A slot is handed out only while it has a generation to go stale in. */
#define GMM_LAST_HANDLE_GENERATION (GMM_MAX_GENERATION - 1)

static bool gmm_range_is_live(const struct gmm_range *range)
{
	return range->state == GMM_SLOT_VALID || range->state == GMM_SLOT_SUSPECT;
}

static u64 *gmm_range_byte_counter(struct gmm_range *range)
{
	struct gmm_stats *stats = &range->ctx->stats;

	return range->flags & GMM_RANGE_PINNED ? &stats->pinned_bytes : &stats->watched_bytes;
}

/* Before it is published a range only remembers its state. */
static void gmm_range_set_state(struct gmm_range *range, enum gmm_slot_state state)
{
	u64 generation = GMM_SLOT_GENERATION(range->handle);

	lockdep_assert_held(&range->ctx->lock);

	range->state = state;
	if (state == GMM_SLOT_VALID)
		range->touched = (struct gmm_span){};
	if (!gmm_range_is_live(range))
		generation++;
	if (range->slot)
		gmm_table_store(&range->ctx->table, range->slot,
				gmm_slot_word(GMM_SLOT_INDEX(range->handle), generation, state));
}

static void gmm_range_set_stale(struct gmm_range *range, enum gmm_cause cause)
{
	struct gmm_context *ctx = range->ctx;

	range->cause = cause;
	gmm_range_set_state(range, GMM_SLOT_STALE);
	if (!range->slot)
		return;

	*gmm_range_byte_counter(range) -= gmm_range_length(range);
	if (cause == GMM_CAUSE_REPLACE)
		ctx->stats.stale_replace++;
	else
		ctx->stats.stale_unmap++;
	trace_gmm_stale(range);
	gmm_context_reap(ctx, range);
}

static void gmm_range_touch(struct gmm_range *range, unsigned long start, unsigned long end)
{
	struct gmm_span *touched = &range->touched;

	start = max(start & PAGE_MASK, range->span.start);
	end = PAGE_ALIGN(min(end, range->span.end));
	touched->start = touched->end ? min(touched->start, start) : start;
	touched->end = max(touched->end, end);

	if (range->state == GMM_SLOT_VALID)
		gmm_range_set_state(range, GMM_SLOT_SUSPECT);
}

/* Runs in any task, reclaim and the OOM reaper included, and may not be allowed to sleep. */
static bool gmm_range_invalidate(struct mmu_interval_notifier *notifier,
				 const struct mmu_notifier_range *event, unsigned long seq)
{
	struct gmm_range *range = container_of(notifier, struct gmm_range, notifier);

	/* These leave every page in place, so they need not disturb a revalidation either. */
	if (event->event == MMU_NOTIFY_PROTECTION_VMA ||
	    event->event == MMU_NOTIFY_PROTECTION_PAGE || event->event == MMU_NOTIFY_SOFT_DIRTY)
		return true;

	spin_lock(&range->ctx->lock);
	mmu_interval_set_seq(notifier, seq);
	if (gmm_range_is_live(range)) {
		trace_gmm_invalidate(range, event);
		/* Unmap is final: mapping a memfd again would pass the comparison. */
		if (event->event == MMU_NOTIFY_UNMAP)
			gmm_range_set_stale(range, GMM_CAUSE_UNMAP);
		else if (event->event == MMU_NOTIFY_RELEASE)
			gmm_range_set_stale(range, GMM_CAUSE_EXIT);
		else
			gmm_range_touch(range, event->start, event->end);
	}
	spin_unlock(&range->ctx->lock);

	/* Any number of ranges can lie on one page. */
	if (mmu_notifier_range_blockable(event))
		cond_resched();
	return true;
}

static const struct mmu_interval_notifier_ops gmm_range_notifier_ops = {
	.invalidate = gmm_range_invalidate,
};

/**
 * gmm_range_detach() - give back a range's pin and notifier
 * @range: A range that is stale, free or was never published
 *
 * Context: Sleeps. May be called more than once.
 */
void gmm_range_detach(struct gmm_range *range)
{
	struct gmm_pin *pin = NULL;

	mutex_lock(&range->detach_lock);
	spin_lock(&range->ctx->lock);
	swap(pin, range->pin);
	spin_unlock(&range->ctx->lock);
	gmm_pin_put(pin);

	if (range->attached)
		mmu_interval_notifier_remove(&range->notifier);
	range->attached = false;
	mutex_unlock(&range->detach_lock);
}

void gmm_range_put(struct gmm_range *range)
{
	if (refcount_dec_and_test(&range->refs))
		kfree(range);
}

static int gmm_range_attach(struct gmm_range *range)
{
	int ret;

	ret = mmu_interval_notifier_insert(&range->notifier, range->ctx->mm, range->span.start,
					   gmm_range_length(range), &gmm_range_notifier_ops);
	/* An address space's first notifier gives way to any signal, not only a fatal one. */
	if (ret)
		return ret == -EINTR ? -ERESTARTNOINTR : ret;
	range->attached = true;

	/* An invalidation that is already under way will not call us, so let it finish. */
	mmu_interval_read_begin(&range->notifier);
	return 0;
}

/* A refused pin is no error: the range is then watched. */
static int gmm_range_pin(struct gmm_range *range, bool write)
{
	struct gmm_span span = range->span;
	struct gmm_pin *pin;

	pin = gmm_pin_create(span.start, span.end, write);
	/* What stands in the way may be the charge for memory that was just unmapped. */
	if (pin == ERR_PTR(-EDQUOT)) {
		flush_work(&range->ctx->reaper);
		pin = gmm_pin_create(span.start, span.end, write);
	}

	if (!IS_ERR(pin)) {
		range->pin = pin;
		range->flags |= GMM_RANGE_PINNED;
	} else if (pin == ERR_PTR(-EDQUOT)) {
		range->flags |= GMM_RANGE_OVER_LIMIT;
	} else if (pin != ERR_PTR(-EFAULT)) {
		return PTR_ERR(pin);
	}
	return 0;
}

/* Gives the range a slot, in whatever state the events during its set-up have left it. */
static int gmm_range_publish(struct gmm_range *range, struct gmm_ioc_track *cmd)
{
	struct gmm_context *ctx = range->ctx;
	u64 *slot;
	u32 index;
	int ret;

	ret = xa_alloc(&ctx->ranges, &index, NULL, XA_LIMIT(0, GMM_MAX_RANGES - 1),
		       GFP_KERNEL_ACCOUNT);
	if (ret)
		return ret == -EBUSY ? -ENOSPC : ret;
	slot = gmm_table_slot(&ctx->table, index);
	if (!slot) {
		xa_erase(&ctx->ranges, index);
		return -ENOMEM;
	}

	spin_lock(&ctx->lock);
	/* The entry is reserved, so this allocates nothing. */
	xa_store(&ctx->ranges, index, range, GFP_NOWAIT);
	range->slot = slot;
	range->handle = gmm_slot_word(index, GMM_SLOT_GENERATION(*slot) + 1, GMM_SLOT_VALID);
	ctx->stats.ranges++;
	*gmm_range_byte_counter(range) += gmm_range_length(range);
	trace_gmm_track(range);

	if (range->state == GMM_SLOT_STALE)
		gmm_range_set_stale(range, range->cause);
	else
		gmm_range_set_state(range, range->state);
	cmd->handle = range->handle;
	cmd->range_flags = range->flags;
	spin_unlock(&ctx->lock);
	return 0;
}

/**
 * gmm_range_track() - start to track a range
 * @ctx: The caller's context
 * @span: Whole pages of the caller's address space
 * @cmd: Gives the flags and the label, and takes the results
 *
 * Return: 0 or a negative errno.
 */
int gmm_range_track(struct gmm_context *ctx, struct gmm_span span, struct gmm_ioc_track *cmd)
{
	struct gmm_survey survey;
	struct gmm_range *range;
	int ret;

	range = kzalloc(sizeof(*range), GFP_KERNEL_ACCOUNT);
	if (!range)
		return -ENOMEM;
	range->ctx = ctx;
	range->span = span;
	range->state = GMM_SLOT_VALID;
	refcount_set(&range->refs, 1);
	mutex_init(&range->detach_lock);
	strscpy(range->label, cmd->label, sizeof(range->label));

	/* Listen first, so that whatever is learnt next is either still true or reported. */
	ret = gmm_range_attach(range);
	if (ret)
		goto err;
	ret = gmm_survey(span.start, span.end, &survey);
	if (ret)
		goto err;
	if (survey.has_shared)
		range->flags |= GMM_RANGE_SHARED;
	if (survey.pinnable && !(cmd->flags & GMM_TRACK_WATCH)) {
		ret = gmm_range_pin(range, survey.has_private);
		if (ret)
			goto err;
	}
	ret = gmm_range_publish(range, cmd);
	if (ret)
		goto err;
	return 0;

err:
	gmm_range_detach(range);
	gmm_range_put(range);
	return ret;
}

static struct gmm_range *gmm_range_find(struct gmm_context *ctx, u64 handle)
{
	struct gmm_range *range = xa_load(&ctx->ranges, GMM_SLOT_INDEX(handle));

	lockdep_assert_held(&ctx->lock);
	return range && range->handle == handle ? range : NULL;
}

/*
 * Turns what a revalidation saw into a verdict and a state. @same is what the
 * comparison found and @collided says that an event came after it began.
 */
static enum gmm_verdict gmm_range_judge(struct gmm_range *range, bool same, bool collided)
{
	bool watched = !(range->flags & GMM_RANGE_PINNED);
	u64 generation = GMM_SLOT_GENERATION(range->handle);

	if (range->state == GMM_SLOT_SUSPECT && watched && generation == GMM_LAST_HANDLE_GENERATION)
		same = false;
	if (gmm_range_is_live(range) && !same)
		gmm_range_set_stale(range, GMM_CAUSE_REPLACE);

	if (range->state == GMM_SLOT_STALE)
		return range->cause == GMM_CAUSE_REPLACE ? GMM_VERDICT_REPLACED :
							   GMM_VERDICT_UNMAPPED;
	if (range->state == GMM_SLOT_VALID)
		return GMM_VERDICT_SAME;

	if (watched)
		range->handle = gmm_slot_word(GMM_SLOT_INDEX(range->handle), generation + 1,
					      GMM_SLOT_VALID);
	gmm_range_set_state(range, collided ? GMM_SLOT_SUSPECT : GMM_SLOT_VALID);
	return watched ? GMM_VERDICT_UNKNOWN : GMM_VERDICT_SAME;
}

static int gmm_range_examine(struct gmm_range *range, u64 *handle)
{
	struct gmm_context *ctx = range->ctx;
	struct gmm_span touched;
	struct gmm_pin *pin;
	unsigned long seq;
	int ret;

	/* The callback runs before the page tables change; this waits until they have. */
	mutex_lock(&range->detach_lock);
	seq = range->attached ? mmu_interval_read_begin(&range->notifier) : 0;
	mutex_unlock(&range->detach_lock);

	spin_lock(&ctx->lock);
	touched = range->touched;
	pin = gmm_pin_get(range->pin);
	spin_unlock(&ctx->lock);

	ret = pin ? gmm_pin_compare(pin, touched.start, touched.end) : 0;
	gmm_pin_put(pin);
	if (ret && ret != -ESTALE)
		return ret;

	spin_lock(&ctx->lock);
	if (gmm_range_find(ctx, *handle) == range) {
		ctx->stats.revalidations++;
		ret = gmm_range_judge(range, !ret, mmu_interval_read_retry(&range->notifier, seq));
		*handle = range->handle;
		trace_gmm_revalidate(range, ret);
	} else {
		ret = -ENOENT;
	}
	spin_unlock(&ctx->lock);
	return ret;
}

/**
 * gmm_range_revalidate() - judge a range
 * @ctx: The caller's context
 * @handle: The range; replaced if the verdict is GMM_VERDICT_UNKNOWN
 *
 * Return: An enum gmm_verdict, or a negative errno.
 */
int gmm_range_revalidate(struct gmm_context *ctx, u64 *handle)
{
	struct gmm_range *range;
	int ret;

	spin_lock(&ctx->lock);
	range = gmm_range_find(ctx, *handle);
	if (!range || range->state != GMM_SLOT_SUSPECT) {
		ret = range ? gmm_range_judge(range, true, false) : -ENOENT;
		spin_unlock(&ctx->lock);
		return ret;
	}
	refcount_inc(&range->refs);
	spin_unlock(&ctx->lock);

	ret = gmm_range_examine(range, handle);
	gmm_range_put(range);
	return ret;
}

/**
 * gmm_range_relabel() - change a range's label, unless it is stale
 * @ctx: Its context
 * @handle: The range
 * @label: The new one
 *
 * Return: 0 or -ENOENT.
 */
int gmm_range_relabel(struct gmm_context *ctx, u64 handle, const char *label)
{
	struct gmm_range *range;

	spin_lock(&ctx->lock);
	range = gmm_range_find(ctx, handle);
	if (range && gmm_range_is_live(range))
		strscpy(range->label, label, sizeof(range->label));
	spin_unlock(&ctx->lock);
	return range ? 0 : -ENOENT;
}

/**
 * gmm_range_untrack() - release a range and its slot
 * @ctx: Its context
 * @handle: The range
 *
 * Return: 0 or -ENOENT.
 */
int gmm_range_untrack(struct gmm_context *ctx, u64 handle)
{
	struct gmm_range *range;

	spin_lock(&ctx->lock);
	range = gmm_range_find(ctx, handle);
	if (!range) {
		spin_unlock(&ctx->lock);
		return -ENOENT;
	}
	trace_gmm_untrack(range);
	ctx->stats.ranges--;
	if (gmm_range_is_live(range))
		*gmm_range_byte_counter(range) -= gmm_range_length(range);
	gmm_range_set_state(range, GMM_SLOT_FREE);

	/* Storing NULL leaves the entry reserved, which retires the slot. */
	if (GMM_SLOT_GENERATION(*range->slot) < GMM_LAST_HANDLE_GENERATION)
		xa_erase(&ctx->ranges, GMM_SLOT_INDEX(handle));
	else
		xa_store(&ctx->ranges, GMM_SLOT_INDEX(handle), NULL, GFP_NOWAIT);
	spin_unlock(&ctx->lock);

	gmm_range_detach(range);
	gmm_range_put(range);
	return 0;
}
