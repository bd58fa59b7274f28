/* SPDX-License-Identifier: MIT */
/*
 * A thread that looks at each region that the module reports on, so that a dead
 * one's pin and registration go without waiting for a look-up. No check relies
 * on it.
 */
#ifndef ADOPT_REAPER_H
#define ADOPT_REAPER_H

struct region_table;

/* Under regions.lock. Does nothing if it runs already. */
int reaper_start(struct region_table *regions);
void reaper_stop(struct region_table *regions);

#endif /* ADOPT_REAPER_H */
