/* SPDX-License-Identifier: MIT */
#ifndef BENCH_TRACK_H
#define BENCH_TRACK_H

#include <libgmm.h>

/* Does nothing, in a shared library of its own, with gmm_check()'s arguments. */
int empty_call(struct gmm *gmm, gmm_id id);

/* The number of ioctls that libgmm has made on the fake module. */
extern _Atomic unsigned long fake_module_ioctls;

#endif /* BENCH_TRACK_H */
