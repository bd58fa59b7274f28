// SPDX-License-Identifier: MIT
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "adopt/region.h"

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

struct registration {
	struct registrar *registrar;
	void *cookie;
	struct span pages;
	uint64_t start, end; /* exact, or the driver would refuse to copy adjacent bytes */
	bool readonly;
	unsigned int holds;
	struct region *region; /* NULL in an orphan */
	struct list link;
};

static int pin(void *arg, void *addr, size_t size, bool readonly, void **cookie)
{
	struct device *device = arg;

	*cookie = addr;
	return device->memory->pin(device, addr, size, readonly);
}

static void unpin(void *arg, void *cookie)
{
	struct device *device = arg;

	device->memory->unpin(device, cookie);
}

/*
 * Staging a small buffer is cheaper than registering it, and small heap blocks that stay
 * registered would collide with the application's own use of CUDA.
 */
const struct registrar_ops registration_gpu_ops = { .reg = pin,
						    .dereg = unpin,
						    .min_bytes = 64 * KIB };

static struct registration *first_in(struct region_table *regions, uint64_t start, uint64_t end)
{
	struct span *pages =
		start < end ? span_find(regions->registrar.registrations, NULL, start, end) : NULL;

	return pages ? container_of(pages, struct registration, pages) : NULL;
}

static bool worth_registering(const struct region_table *regions, uint64_t start, uint64_t end)
{
	const struct registrar_ops *ops = regions->registrar.ops;

	return ops && start < end && end - start >= ops->min_bytes;
}

/* Faults the pages in, or the driver's own pin would raise events on watched memory. */
void region_prefault(struct region_table *regions, struct region *region)
{
	uint64_t start = align_down(region->span.start, regions->page);

	if (region->handle && worth_registering(regions, region->span.start, region->span.end) &&
	    !(region->range_flags & (GMM_RANGE_PINNED | GMM_RANGE_SHARED)) &&
	    !(region->flags & GMM_ADOPT_READONLY))
		madvise((void *)(uintptr_t)start, region->span.end - start, MADV_POPULATE_WRITE);
}

/*
 * Whether [@start, @end) overlaps a private mapping of a file. True if /proc cannot tell. The lines
 * of /proc/self/maps are "START-END PERMS OFFSET MAJOR:MINOR INODE PATH".
 */
static bool maps_private_file(uint64_t start, uint64_t end)
{
	FILE *maps = fopen("/proc/self/maps", "re");
	bool found = !maps;
	char *line = NULL;
	size_t size = 0;

	/* Lines are sorted by address, so stop early and the kernel need not format the rest. */
	while (!found && start < end) {
		uint64_t from, to;
		char *at;

		if (getline(&line, &size, maps) < 0) {
			found = true;
			break;
		}
		from = strtoull(line, &at, 16);
		to = strtoull(at + 1, &at, 16);
		if (from >= end)
			break;
		if (to <= start)
			continue;
		found = at[strlen(" rwx")] == 'p' &&
			strtoull(strchr(strchr(at, ':'), ' '), NULL, 10);
		start = to;
	}
	free(line);
	if (maps)
		fclose(maps);
	return found;
}

/*
 * To pin a private mapping of a file, the kernel copies each page: from 6.2 on even for reading.
 * The module pins no such mapping.
 */
static bool would_copy_a_file(const struct region *region, uint64_t start, uint64_t end)
{
	return (region->flags & GMM_ADOPT_READONLY) && !(region->range_flags & GMM_RANGE_PINNED) &&
	       maps_private_file(start, end);
}

/* Failure is normal, as for a file on disk or memory that other code has registered. */
static void try_register(struct region_table *regions, struct region *region, uint64_t start,
			 uint64_t end)
{
	struct registrar *registrar = &regions->registrar;
	void *addr = (void *)(uintptr_t)start;
	struct registration *registration;
	int ret;

	if (!worth_registering(regions, start, end) || would_copy_a_file(region, start, end))
		return;
	registration = malloc(sizeof(*registration));
	if (!registration)
		return;

	*registration = (struct registration){
		.registrar = registrar,
		.pages = { align_down(start, regions->page), align_up(end, regions->page) },
		.start = start,
		.end = end,
		.holds = 1,
		.region = region,
	};
	ret = registrar->ops->reg(registrar->arg, addr, end - start, false, &registration->cookie);

	/* A later store may replace pages that were pinned read-only; only gmm.ko sees that. */
	if (ret && ret != -EEXIST && (region->flags & GMM_ADOPT_READONLY) && region->handle) {
		registration->readonly = true;
		ret = registrar->ops->reg(registrar->arg, addr, end - start, true,
					  &registration->cookie);
	}
	if (ret) {
		free(registration);
		return;
	}
	span_insert(&registrar->registrations, &registration->pages);
	list_add(&registration->link, &region->registrations);
	counter_add(regions->gmm->counters, GMM_COUNTER_REGISTERED,
		    registration->pages.end - registration->pages.start);
}

static void put_locked(struct region_table *regions, struct registration *registration)
{
	struct registrar *registrar = registration->registrar;

	if (--registration->holds)
		return;
	registrar->ops->dereg(registrar->arg, registration->cookie);
	counter_add(regions->gmm->counters, GMM_COUNTER_REGISTERED,
		    registration->pages.start - registration->pages.end);
	span_remove(&registrar->registrations, &registration->pages);
	free(registration);
}

void registration_put(struct region_table *regions, struct registration *registration)
{
	pthread_mutex_lock(&regions->lock);
	put_locked(regions, registration);
	pthread_mutex_unlock(&regions->lock);
}

void region_unregister(struct region_table *regions, struct region *region)
{
	struct registration *registration;

	while ((registration = list_pop(&region->registrations, struct registration, link))) {
		registration->region = NULL;
		put_locked(regions, registration);
	}
	region->registered = false;
}

static bool can_lend(struct region_table *regions, const struct registration *registration,
		     bool write)
{
	const struct region *owner = registration->region;

	/* One that the cache would not keep must be released by its owner's gmm_free(). */
	return owner && regcache_admits(regions, owner) &&
	       track_valid(&regions->gmm->tracker, owner->handle) &&
	       !(write && registration->readonly);
}

/* Removes stale registrations, and idle ones that would split @region's into pieces. */
static void remove_conflicts(struct region_table *regions, struct region *region, bool borrow)
{
	uint64_t start = region->span.start, end = region->span.end, at = start;
	bool write = !(region->flags & GMM_ADOPT_READONLY);
	struct registration *other;

	while ((other = first_in(regions, at, end))) {
		struct region *owner = other->region;
		bool overlaps = other->start < end && other->end > start;
		bool serves = borrow && other->start <= start && other->end >= end &&
			      !(write && other->readonly);

		at = other->pages.end;
		if (!owner || owner == region ||
		    region_revalidate_locked(regions, owner) != STALE_NONE)
			continue;
		if (overlaps && !serves && regcache_is_idle(owner))
			region_unregister(regions, owner);
	}
}

void region_register(struct region_table *regions, struct region *region, bool borrow)
{
	uint64_t at = region->span.start, end = region->span.end;
	struct registration *other;

	if (region->registered || region->stale != STALE_NONE ||
	    !worth_registering(regions, at, end))
		return;
	remove_conflicts(regions, region, borrow);

	/* A conflicting registration may be gone next time. */
	region->registered = true;
	while ((other = first_in(regions, at, end))) {
		if (other->region != region && other->start < end &&
		    other->end > region->span.start)
			region->registered = false;
		try_register(regions, region, at, other->pages.start);
		at = other->pages.end;
	}
	try_register(regions, region, at, end);
}

size_t registration_get(struct region_table *regions, struct region *region, const void *addr,
			size_t size, bool write, bool borrow, struct registration **out)
{
	uint64_t start = (uintptr_t)addr, end = start + size;
	struct registration *found;

	*out = NULL;
	pthread_mutex_lock(&regions->lock);
	region_register(regions, region, borrow);

	found = first_in(regions, start, end);
	if (found && start < found->start) {
		end = min_u64(end, found->start);
	} else if (found && start >= found->end) {
		end = min_u64(end, found->pages.end);
	} else if (found) {
		end = min_u64(end, found->end);
		if (found->region == region || (borrow && can_lend(regions, found, write))) {
			found->holds++;
			*out = found;
		}
	}
	pthread_mutex_unlock(&regions->lock);
	return end - start;
}
