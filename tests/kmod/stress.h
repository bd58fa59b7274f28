/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Threads change memory, fork, track and check, in processes that are killed at
 * random points. Nothing here depends on gmm.
 */
#ifndef TESTS_KMOD_STRESS_H
#define TESTS_KMOD_STRESS_H

#include <stddef.h>
#include <stdint.h>

/**
 * struct tracker - what is under test. All but @open are called by several threads at once.
 * @open: Called once in each process, which is killed without a chance to close
 * @track: Tracks a range and stores a ticket for it. Returns 0, or a negative errno
 * @check: Returns 0 if the range's pages are the ones that were tracked, -ESTALE
 *	if they are not or may not be, or another negative errno
 * @untrack: Releases a ticket
 *
 * A range can end up watched, if its pin raced with a change. @check must then
 * count a renewal as -ESTALE.
 */
struct tracker {
	void (*open)(void);
	int (*track)(void *addr, size_t length, uint64_t *ticket);
	int (*check)(uint64_t ticket);
	void (*untrack)(uint64_t ticket);
};

/**
 * struct stress_result - what a run saw
 * @passes: Checks that returned 0
 * @caught: Checks that returned -ESTALE
 * @missed: Checks that returned 0 although a change had begun after the range was
 *	tracked and ended before the check
 * @kills: Processes killed
 * @crashes: Processes that ended by themselves, as they do on an unexpected errno
 */
struct stress_result {
	unsigned long passes;
	unsigned long caught;
	unsigned long missed;
	unsigned long kills;
	unsigned long crashes;
};

/* Runs for @duration seconds, or longer on a slow machine, until it has caught enough changes. */
struct stress_result stress_run(const struct tracker *tracker, double duration);

#endif /* TESTS_KMOD_STRESS_H */
