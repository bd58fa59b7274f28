/* SPDX-License-Identifier: MIT */
/*
 * The reaper thread revalidates each region that gmm.ko reports an event on, so that a stale
 * region's pin and registration are released without waiting for a look-up. No check relies on it.
 */
#ifndef ADOPT_REAPER_H
#define ADOPT_REAPER_H

struct region_table;

/* Starts the thread unless it is running. Caller holds regions.lock. */
int reaper_start(struct region_table *regions);
void reaper_stop(struct region_table *regions);

#endif /* ADOPT_REAPER_H */
