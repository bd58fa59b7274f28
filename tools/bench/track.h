/* SPDX-License-Identifier: MIT */
#ifndef BENCH_TRACK_H
#define BENCH_TRACK_H

#include <libgmm.h>

/* Does nothing, in a shared library of its own, with gmm_check()'s arguments. */
int empty_call(struct gmm *gmm, gmm_id id);

/* How often libgmm has called what it takes for the module. */
extern _Atomic unsigned long plain_table_ioctls;

#endif /* BENCH_TRACK_H */
