/* SPDX-License-Identifier: GPL-2.0 */
/* Tries every hazard pinned and watched, and the harmless ones under a storm too. */
#ifndef TESTS_KMOD_TRIALS_H
#define TESTS_KMOD_TRIALS_H

#include "hazards.h"

/**
 * struct trial - one row, in one way
 * @hazard: The row
 * @watched: The range is to have no pin
 * @storm: The event is to happen again and again
 * @scene: Set up before the trial, and torn down after it
 */
struct trial {
	const struct hazard *hazard;
	bool watched;
	bool storm;
	struct scene scene;
};

/* Runs each in a process of its own, prints TAP, and exits. */
_Noreturn void run_trials(bool (*passes)(struct trial *trial));

#endif /* TESTS_KMOD_TRIALS_H */
