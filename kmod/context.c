// SPDX-License-Identifier: GPL-2.0
/* The life of a context, and the work that it does in the background. */
#include <linux/cred.h>
#include <linux/sched/mm.h>
#include <linux/slab.h>

#include "context.h"
#include "netlink.h"
#include "range.h"

#define GMM_EVENTS_PER_SECOND 100

DEFINE_XARRAY_ALLOC1(gmm_contexts);
DECLARE_RWSEM(gmm_contexts_lock);

static struct workqueue_struct *gmm_workqueue;

static void gmm_reaper(struct work_struct *work)
{
	struct gmm_context *ctx = container_of(work, struct gmm_context, reaper);
	struct llist_node *oldest = llist_reverse_order(llist_del_all(&ctx->stale));
	struct gmm_range *range, *next;

	llist_for_each_entry_safe(range, next, oldest, stale_node) {
		gmm_range_detach(range);
		if (!gmm_events_send_stale(range)) {
			atomic64_inc(&ctx->events_dropped);
			queue_delayed_work(gmm_workqueue, &ctx->announcer, HZ);
		}
		gmm_range_put(range);
		cond_resched();
	}
}

static void gmm_announcer(struct work_struct *work)
{
	struct gmm_context *ctx = container_of(work, struct gmm_context, announcer.work);
	u64 dropped = atomic64_xchg(&ctx->events_dropped, 0);

	if (dropped)
		gmm_events_send_dropped(ctx, dropped);
}

/**
 * gmm_context_reap() - have a stale range detached and reported soon
 * @ctx: Its context
 * @range: The range. This happens to it at most once.
 *
 * Context: Does not sleep.
 */
void gmm_context_reap(struct gmm_context *ctx, struct gmm_range *range)
{
	refcount_inc(&range->refs);
	if (llist_add(&range->stale_node, &ctx->stale))
		queue_work(gmm_workqueue, &ctx->reaper);
}

struct gmm_stats gmm_context_stats(struct gmm_context *ctx)
{
	struct gmm_stats stats;

	spin_lock(&ctx->lock);
	stats = ctx->stats;
	spin_unlock(&ctx->lock);
	return stats;
}

static void gmm_context_free(struct gmm_context *ctx)
{
	xa_destroy(&ctx->ranges);
	gmm_table_destroy(&ctx->table);
	put_pid(ctx->pid);
	gmm_image_destroy(&ctx->image);
	put_cred(ctx->cred);
	mmdrop(ctx->mm);
	kfree(ctx);
}

/**
 * gmm_context_create() - make a context for the caller's address space
 *
 * Return: The context, or an error pointer.
 */
struct gmm_context *gmm_context_create(void)
{
	static u32 next_id;
	struct gmm_context *ctx;
	int ret;

	if (!current->mm)
		return ERR_PTR(-EPERM);

	ctx = kzalloc(sizeof(*ctx), GFP_KERNEL_ACCOUNT);
	if (!ctx)
		return ERR_PTR(-ENOMEM);
	ret = gmm_table_init(&ctx->table);
	if (ret) {
		kfree(ctx);
		return ERR_PTR(ret);
	}

	mmgrab(current->mm);
	ctx->mm = current->mm;
	ctx->cred = get_current_cred();
	gmm_image_init(&ctx->image);
	ctx->pid = get_task_pid(current, PIDTYPE_TGID);
	get_task_comm(ctx->comm, current->group_leader);
	spin_lock_init(&ctx->lock);
	xa_init_flags(&ctx->ranges, XA_FLAGS_ALLOC | XA_FLAGS_ACCOUNT);
	init_llist_head(&ctx->stale);
	INIT_WORK(&ctx->reaper, gmm_reaper);
	INIT_DELAYED_WORK(&ctx->announcer, gmm_announcer);
	ratelimit_state_init(&ctx->event_limit, HZ, GMM_EVENTS_PER_SECOND);
	/* Otherwise each burst would leave a line in the kernel's log. */
	ratelimit_set_flags(&ctx->event_limit, RATELIMIT_MSG_ON_RELEASE);

	down_write(&gmm_contexts_lock);
	ret = xa_alloc_cyclic(&gmm_contexts, &ctx->id, ctx, xa_limit_32b, &next_id, GFP_KERNEL);
	up_write(&gmm_contexts_lock);
	if (ret < 0) {
		gmm_context_free(ctx);
		return ERR_PTR(ret);
	}
	return ctx;
}

/**
 * gmm_context_destroy() - release a context and everything in it
 * @ctx: A context on which no file operation can run any more
 */
void gmm_context_destroy(struct gmm_context *ctx)
{
	struct gmm_range *range;
	unsigned long index;

	down_write(&gmm_contexts_lock);
	xa_erase(&gmm_contexts, ctx->id);
	up_write(&gmm_contexts_lock);

	xa_for_each(&ctx->ranges, index, range) {
		gmm_range_untrack(ctx, range->handle);
		cond_resched();
	}
	/* With every range free, nothing can queue it again. */
	flush_work(&ctx->reaper);
	flush_delayed_work(&ctx->announcer);
	gmm_context_free(ctx);
}

int gmm_contexts_init(void)
{
	gmm_workqueue = alloc_workqueue("gmm", WQ_UNBOUND, 0);
	return gmm_workqueue ? 0 : -ENOMEM;
}

void gmm_contexts_exit(void)
{
	destroy_workqueue(gmm_workqueue);
	xa_destroy(&gmm_contexts);
}
