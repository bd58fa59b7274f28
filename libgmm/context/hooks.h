/* SPDX-License-Identifier: MIT */
/*
 * What the lower layers tell the recorder, which trace/record/recorder.c defines. Each
 * call follows the success of what it reports, and all but the first are made
 * only if tracing(). None is made under a storage's lock.
 */
#ifndef CONTEXT_HOOKS_H
#define CONTEXT_HOOKS_H

#include <libgmm.h>

#include "core/util.h"

struct op;

#pragma GCC visibility push(hidden)
extern atomic_bool tracer_on;

/* Starts the recording that $GMM_TRACE asks for, once in a process. */
int tracer_opened(void);
/* @gmm has lost all of its storage. */
void tracer_closed(const struct gmm *gmm);

void tracer_born(gmm_id id);
/* Before the memory can be another's. */
void tracer_freed(gmm_id id);
/* Under the stream's lock, and under the graph's. */
void tracer_queued(const struct op *op);
void tracer_launched(const struct gmm_graph *graph);
#pragma GCC visibility pop

static inline bool tracing(void)
{
	return unlikely(load_relaxed(&tracer_on));
}

#endif /* CONTEXT_HOOKS_H */
