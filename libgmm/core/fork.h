/* SPDX-License-Identifier: MIT */
/* Detects objects that a forked child has inherited from its parent. */
#ifndef CORE_FORK_H
#define CORE_FORK_H

#pragma GCC visibility push(hidden)
extern unsigned int fork_depth;
#pragma GCC visibility pop

/* Starts counting forks. Called once per process. Returns 0 or pthread_atfork()'s error. */
int fork_init(void);

/* Returns the number of forks between the process that called fork_init() and this one. */
static inline unsigned int fork_count(void)
{
	return fork_depth;
}

#endif /* CORE_FORK_H */
