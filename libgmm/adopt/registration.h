/* SPDX-License-Identifier: MIT */
/*
 * Tracks which adopted bytes the GPU can access directly.
 *
 * The driver lets no page be registered twice, and never notices a change of mapping. So a
 * registration belongs to the region whose range in gmm.ko validates it, and covers only pages that
 * no other registration had. When the region drops it, it becomes an orphan: unusable, but blocking
 * its pages until the work that holds it has finished.
 */
#ifndef ADOPT_REGISTRATION_H
#define ADOPT_REGISTRATION_H

#include "core/span.h"
#include "core/util.h"

struct region;
struct region_table;
struct registration;

/*
 * A registrar makes host memory accessible to a device. Its callbacks run under regions.lock, on
 * any thread including the reaper's, and are never asked to register a page twice.
 */
struct registrar_ops {
	/* Returns -EEXIST if other code has registered some of the pages. */
	int (*reg)(void *arg, void *addr, size_t size, bool readonly, void **cookie);
	void (*dereg)(void *arg, void *cookie);
	size_t min_bytes; /* smaller ranges are staged instead */
};

struct registrar {
	const struct registrar_ops *ops; /* NULL if the device needs no registration */
	void *arg;
	struct span *registrations; /* by their pages */
};

/* Registers with cuMemHostRegister(). Its argument is the struct device. */
extern const struct registrar_ops registration_gpu_ops;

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
void registration_put(struct region_table *regions, struct registration *registration);

#endif /* ADOPT_REGISTRATION_H */
