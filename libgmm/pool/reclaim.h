/* SPDX-License-Identifier: MIT */
/* The out-of-memory path of every allocation, whether by a pool or by the driver. */
#ifndef POOL_RECLAIM_H
#define POOL_RECLAIM_H

#include "context/context.h"

/*
 * Frees more memory in @place at each call, and returns false when nothing is left to try.
 * *@step starts at 0. @size is the bytes wanted, or 0 if that is unknown. It waits for streams,
 * so the caller holds no stream's lock or later one, nor gmm.lock, and is not a worker thread.
 */
bool reclaim_step(struct gmm *gmm, enum gmm_place place, size_t size, unsigned int *step);

/* Evaluates @attempt, and again after each step for as long as it returns -ENOMEM. */
#define with_reclaim(gmm, place, size, attempt)                \
	({                                                     \
		unsigned int step_ = 0;                        \
		int attempt_;                                  \
                                                               \
		while ((attempt_ = (attempt)) == -ENOMEM &&    \
		       reclaim_step(gmm, place, size, &step_)) \
			;                                      \
		attempt_;                                      \
	})

/* with_reclaim() for a backend call, which allocates an unknown amount from the driver. */
#define with_device_reclaim(gmm, attempt) \
	((gmm)->device->is_gpu ? with_reclaim(gmm, GMM_DEVICE, 0, attempt) : (attempt))

#endif /* POOL_RECLAIM_H */
