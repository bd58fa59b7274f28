/* SPDX-License-Identifier: GPL-2.0 */
#undef TRACE_SYSTEM
#define TRACE_SYSTEM gmm

#if !defined(GMM_TRACE_H) || defined(TRACE_HEADER_MULTI_READ)
#define GMM_TRACE_H

#include <linux/tracepoint.h>

#include "range.h"

/* clang-format off */
TRACE_DEFINE_ENUM(GMM_CAUSE_UNMAP);
TRACE_DEFINE_ENUM(GMM_CAUSE_REPLACE);
TRACE_DEFINE_ENUM(GMM_CAUSE_EXIT);
TRACE_DEFINE_ENUM(GMM_VERDICT_SAME);
TRACE_DEFINE_ENUM(GMM_VERDICT_UNKNOWN);
TRACE_DEFINE_ENUM(GMM_VERDICT_UNMAPPED);
TRACE_DEFINE_ENUM(GMM_VERDICT_REPLACED);
TRACE_DEFINE_ENUM(MMU_NOTIFY_UNMAP);
TRACE_DEFINE_ENUM(MMU_NOTIFY_CLEAR);
TRACE_DEFINE_ENUM(MMU_NOTIFY_RELEASE);
TRACE_DEFINE_ENUM(MMU_NOTIFY_MIGRATE);

DECLARE_EVENT_CLASS(gmm_range_class,
	TP_PROTO(const struct gmm_range *range),
	TP_ARGS(range),
	TP_STRUCT__entry(
		__field(u32, context)
		__field(u32, flags)
		__field(u64, handle)
		__field(unsigned long, start)
		__field(unsigned long, end)
	),
	TP_fast_assign(
		__entry->context = range->ctx->id;
		__entry->flags = range->flags;
		__entry->handle = range->handle;
		__entry->start = range->span.start;
		__entry->end = range->span.end;
	),
	TP_printk("context=%u handle=%#llx span=%#lx-%#lx flags=%#x",
		  __entry->context, __entry->handle, __entry->start, __entry->end, __entry->flags)
);

DEFINE_EVENT(gmm_range_class, gmm_track,
	TP_PROTO(const struct gmm_range *range),
	TP_ARGS(range)
);

DEFINE_EVENT(gmm_range_class, gmm_untrack,
	TP_PROTO(const struct gmm_range *range),
	TP_ARGS(range)
);

/* Fires in the task that causes the event. The handle is 0 while the range is being set up. */
TRACE_EVENT(gmm_invalidate,
	TP_PROTO(const struct gmm_range *range, const struct mmu_notifier_range *event),
	TP_ARGS(range, event),
	TP_STRUCT__entry(
		__field(u32, context)
		__field(u32, event)
		__field(u64, handle)
		__field(unsigned long, start)
		__field(unsigned long, end)
	),
	TP_fast_assign(
		__entry->context = range->ctx->id;
		__entry->event = event->event;
		__entry->handle = range->handle;
		__entry->start = event->start;
		__entry->end = event->end;
	),
	TP_printk("context=%u handle=%#llx span=%#lx-%#lx event=%s",
		  __entry->context, __entry->handle, __entry->start, __entry->end,
		  __print_symbolic(__entry->event,
				   { MMU_NOTIFY_UNMAP, "unmap" },
				   { MMU_NOTIFY_CLEAR, "clear" },
				   { MMU_NOTIFY_RELEASE, "release" },
				   { MMU_NOTIFY_MIGRATE, "migrate" }))
);

TRACE_EVENT(gmm_revalidate,
	TP_PROTO(const struct gmm_range *range, enum gmm_verdict verdict),
	TP_ARGS(range, verdict),
	TP_STRUCT__entry(
		__field(u32, context)
		__field(u32, verdict)
		__field(u64, handle)
		__field(bool, collided)
	),
	TP_fast_assign(
		__entry->context = range->ctx->id;
		__entry->verdict = verdict;
		__entry->handle = range->handle;
		__entry->collided = range->state == GMM_SLOT_SUSPECT;
	),
	TP_printk("context=%u handle=%#llx verdict=%s collided=%d",
		  __entry->context, __entry->handle,
		  __print_symbolic(__entry->verdict,
				   { GMM_VERDICT_SAME, "same" },
				   { GMM_VERDICT_UNKNOWN, "unknown" },
				   { GMM_VERDICT_UNMAPPED, "unmapped" },
				   { GMM_VERDICT_REPLACED, "replaced" }),
		  __entry->collided)
);

TRACE_EVENT(gmm_stale,
	TP_PROTO(const struct gmm_range *range),
	TP_ARGS(range),
	TP_STRUCT__entry(
		__field(u32, context)
		__field(u32, cause)
		__field(u64, handle)
	),
	TP_fast_assign(
		__entry->context = range->ctx->id;
		__entry->cause = range->cause;
		__entry->handle = range->handle;
	),
	TP_printk("context=%u handle=%#llx cause=%s",
		  __entry->context, __entry->handle,
		  __print_symbolic(__entry->cause,
				   { GMM_CAUSE_UNMAP, "unmap" },
				   { GMM_CAUSE_REPLACE, "replace" },
				   { GMM_CAUSE_EXIT, "exit" }))
);
/* clang-format on */

#endif /* GMM_TRACE_H */

#undef TRACE_INCLUDE_PATH
#define TRACE_INCLUDE_PATH .
#define TRACE_INCLUDE_FILE trace
#include <trace/define_trace.h>
