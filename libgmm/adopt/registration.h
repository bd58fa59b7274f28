/* SPDX-License-Identifier: MIT */
/*
 * Which adopted bytes the GPU may reach directly.
 *
 * The driver lets no page be registered twice, and never notices a change of
 * mapping. So a *registration* belongs to the region whose range vouches for
 * it, and covers what no other registration had. When the region gives it up,
 * it lingers as an orphan, unusable but still in the way, until the work that
 * holds it has finished.
 */
#ifndef ADOPT_REGISTRATION_H
#define ADOPT_REGISTRATION_H

#include "adopt/region.h"

struct registration;

/* These three run under regions.lock. */
void region_prefault(struct region_table *regions, struct region *region);
void region_register(struct region_table *regions, struct region *region, bool borrow);
void region_unregister(struct region_table *regions, struct region *region);

/*
 * Returns how many of the @size bytes at @addr in @region one copy can move.
 * *@out is the registration that they lie in, held, or NULL if they must be staged.
 *
 * Work that finishes soon may @borrow another region's registration. A graph may
 * not: it would keep the orphan for as long as it lives.
 */
size_t registration_get(struct region_table *regions, struct region *region, const void *addr,
			size_t size, bool write, bool borrow, struct registration **out);
void registration_put(struct region_table *regions, struct registration *registration);

#endif /* ADOPT_REGISTRATION_H */
