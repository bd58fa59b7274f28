/* SPDX-License-Identifier: MIT */
/* How the lower layers report events to the trace recorder, in trace/record/. */
#ifndef CONTEXT_HOOKS_H
#define CONTEXT_HOOKS_H

#include <libgmm.h>

#include "core/util.h"

struct op;

/* Each is called after the event has succeeded, and never under a storage's lock. */
struct trace_hooks {
	void (*storage_created)(gmm_id id);
	/* Called before the memory can be reused. */
	void (*storage_freed)(gmm_id id);
	/* Caller holds the stream's lock. */
	void (*op_queued)(const struct op *op);
	/* Caller holds the graph's lock. */
	void (*graph_launched)(const struct gmm_graph *graph);
	/* All storage of @gmm is gone. */
	void (*context_closed)(const struct gmm *gmm);
};

#pragma GCC visibility push(hidden)
/* NULL unless a trace is being recorded. The table is constant, so a relaxed load is enough. */
extern const struct trace_hooks *_Atomic context_trace_hooks;
#pragma GCC visibility pop

#define call_trace_hook(hook, arg)                                                     \
	do {                                                                           \
		const struct trace_hooks *hooks_ = load_relaxed(&context_trace_hooks); \
                                                                                       \
		if (unlikely(hooks_))                                                  \
			hooks_->hook(arg);                                             \
	} while (0)

#endif /* CONTEXT_HOOKS_H */
