// SPDX-License-Identifier: MIT
#include "context/context.h"
#include "context/hooks.h"

const struct trace_hooks *_Atomic context_trace_hooks;

void context_add(struct gmm *gmm, struct context_child *child,
		 void (*destroy)(struct context_child *child))
{
	child->destroy = destroy;
	pthread_mutex_lock(&gmm->lock);
	list_add(&child->link, &gmm->children);
	pthread_mutex_unlock(&gmm->lock);
}

void context_remove(struct gmm *gmm, struct context_child *child)
{
	pthread_mutex_lock(&gmm->lock);
	list_del(&child->link);
	pthread_mutex_unlock(&gmm->lock);
}

void context_reclaim(struct gmm *gmm, enum gmm_place place, enum reclaim_level level)
{
	for (int step = level; step >= RECLAIM_IDLE; step--)
		for (int which = 0; which < NR_SHRINKERS; which++)
			context_shrink(gmm, which, place, step);
}
