/* SPDX-License-Identifier: GPL-2.0 */
#ifndef GMM_CONTEXT_H
#define GMM_CONTEXT_H

#include <linux/llist.h>
#include <linux/ratelimit.h>
#include <linux/rwsem.h>
#include <linux/sched.h>
#include <linux/workqueue.h>

#include "image.h"
#include "table.h"

struct gmm_range;

/* A context's counters. gmm.yaml says what each one means. */
struct gmm_stats {
	u64 ranges;
	u64 pinned_bytes;
	u64 watched_bytes;
	u64 revalidations;
	u64 stale_unmap;
	u64 stale_replace;
};

/**
 * struct gmm_context - one open of /dev/gmm
 * @mm: The opener's. Only the struct is held: the table's mapping holds the
 *	file, so holding the address space would be a cycle.
 * @cred: The opener's
 * @image: The opener's
 * @pid: The opener's thread group
 * @comm: Its name at the time
 * @id: The key in gmm_contexts
 * @lock: Guards @ranges' entries, stores to @table, @stats and each range's
 *	changing fields. Notifier callbacks take it, so its holders do not sleep
 *	or allocate.
 * @ranges: By slot. A slot that is being set up or has retired is reserved.
 * @table: What the process maps
 * @stats: For observers
 * @epoch_read: What read() last returned
 * @stale: Ranges that wait for @reaper, each with a reference
 * @reaper: Does for a stale range what a notifier callback may not
 * @event_limit: Used only by @reaper
 * @events_dropped: By @event_limit, and not yet announced
 * @announcer: Tells the listeners of those
 */
struct gmm_context {
	struct mm_struct *mm;
	const struct cred *cred;
	struct gmm_image image;
	struct pid *pid;
	char comm[TASK_COMM_LEN];
	u32 id;

	spinlock_t lock; /* innermost but for the xarray's, the wait queue's and the work queue's */
	struct xarray ranges;
	struct gmm_table table;
	struct gmm_stats stats;
	u64 epoch_read;

	struct llist_head stale;
	struct work_struct reaper;
	struct ratelimit_state event_limit;
	atomic64_t events_dropped;
	struct delayed_work announcer;
};

/* Every open context, by id. Holding the lock for reading keeps them all alive. */
extern struct xarray gmm_contexts;
extern struct rw_semaphore gmm_contexts_lock;

int gmm_contexts_init(void);
void gmm_contexts_exit(void);
struct gmm_context *gmm_context_create(void);
void gmm_context_destroy(struct gmm_context *ctx);
void gmm_context_reap(struct gmm_context *ctx, struct gmm_range *range);
struct gmm_stats gmm_context_stats(struct gmm_context *ctx);

#endif /* GMM_CONTEXT_H */
