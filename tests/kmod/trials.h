/* SPDX-License-Identifier: GPL-2.0 */
/* Runs every hazard on a pinned and on a watched range, and the harmless ones in a loop too. */
#ifndef TESTS_KMOD_TRIALS_H
#define TESTS_KMOD_TRIALS_H

#include "hazards.h"

/**
 * struct trial - one variant of one hazard
 * @hazard: The event
 * @watched: The range is watched instead of pinned
 * @storm: The event is repeated in a loop
 * @scene: Set up before the trial, and torn down after it
 */
struct trial {
	const struct hazard *hazard;
	bool watched;
	bool storm;
	struct scene scene;
};

/* Runs each trial in a process of its own, prints TAP, and exits. */
_Noreturn void run_trials(bool (*passes)(struct trial *trial));

#endif /* TESTS_KMOD_TRIALS_H */
