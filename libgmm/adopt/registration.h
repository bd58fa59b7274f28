/* SPDX-License-Identifier: MIT */
/*
 * Tracks which adopted bytes the GPUs can access directly.
 *
 * The driver lets no page of the process be registered twice, and never notices a change of mapping.
 * So a registration covers only pages that no other one had, and is *owned* by regions that contain
 * it, whose ranges in gmm.ko validate it: at most one of each context. When the last drops it, it
 * becomes an orphan: unusable, but blocking its pages until the work that holds it has finished.
 *
 * This does not use rcache/, which registers whole ranges: an adoption registers only the pages
 * that are still free, and a copy is split between registrations.
 */
#ifndef ADOPT_REGISTRATION_H
#define ADOPT_REGISTRATION_H

#include "core/span.h"
#include "core/util.h"

struct region;
struct region_table;
struct registration;

/* Prepares a new region for region_register(). Caller holds regions.lock. */
void region_prefault(struct region_table *regions, struct region *region);
/*
 * Registers what it can of the region; see registration_get() for @borrow. Caller holds
 * regions.lock.
 */
void region_register(struct region_table *regions, struct region *region, bool borrow);
/* Drops the region's registrations. Caller holds regions.lock. */
void region_unregister(struct region_table *regions, struct region *region);

/*
 * Returns how many of the @size bytes at @addr in @region one copy can move. *@out is the
 * registration that contains them, with a hold, or NULL if they must be staged.
 *
 * Work that finishes soon may @borrow another region's registration. A graph may not: it would keep
 * the orphan for as long as it lives.
 */
size_t registration_get(struct region_table *regions, struct region *region, const void *addr,
			size_t size, bool write, bool borrow, struct registration **out);
void registration_put(struct registration *registration);

#endif /* ADOPT_REGISTRATION_H */
