// SPDX-License-Identifier: MIT
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "adopt/region.h"

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

/*
 * Staging a small buffer is cheaper than registering it, and small heap blocks that stay
 * registered would collide with the application's own use of CUDA.
 */
#define MIN_REGISTERED (64 * KIB)

struct registration {
	/* References, since the driver drops a registration with the CUDA context that made it. */
	struct device *device;
	union counter_page *counters;
	struct span pages;
	uint64_t start, end; /* exact, or the driver would refuse to copy adjacent bytes */
	bool readonly;
	bool lost; /* renewing it has failed, and it has left the tree */
	unsigned int jobs; /* that hold it */
	struct list owners; /* empty in an orphan */
};

struct ownership {
	struct registration *registration;
	struct region_table *regions;
	struct region *region;
	uint64_t handle; /* the region's, when this began */
	struct list in_registration, in_region;
};

/*
 * Guards the tree and every registration, and nests in regions.lock. Only a GPU's context takes it,
 * and none can be opened in the child of a process that has had one.
 */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct span *by_pages;

static struct registration *first_in(uint64_t start, uint64_t end)
{
	struct span *pages = start < end ? span_find(by_pages, NULL, start, end) : NULL;

	return pages ? container_of(pages, struct registration, pages) : NULL;
}

/* Returns the region of this context that owns it, or NULL. */
static struct region *owner_in(const struct region_table *regions,
			       struct registration *registration)
{
	struct ownership *ownership;

	list_for_each_entry(ownership, &registration->owners, in_registration)
		if (ownership->regions == regions)
			return ownership->region;
	return NULL;
}

static bool worth_registering(const struct region_table *regions, uint64_t start, uint64_t end)
{
	return regions->gmm->device->is_gpu && start < end && end - start >= MIN_REGISTERED;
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

static int pin(const struct registration *registration)
{
	struct device *device = registration->device;

	return device->memory->pin(device, (void *)(uintptr_t)registration->start,
				   registration->end - registration->start, registration->readonly);
}

static void unpin(const struct registration *registration)
{
	struct device *device = registration->device;

	device->memory->unpin(device, (void *)(uintptr_t)registration->start);
}

static void leave_tree(struct registration *registration)
{
	counter_add(registration->counters, GMM_COUNTER_REGISTERED,
		    registration->pages.start - registration->pages.end);
	span_remove(&by_pages, &registration->pages);
}

static void release_if_unused(struct registration *registration)
{
	if (registration->jobs || !list_empty(&registration->owners))
		return;
	if (!registration->lost) {
		unpin(registration);
		leave_tree(registration);
	}
	counters_close(registration->counters);
	device_put(registration->device);
	free(registration);
}

static bool add_owner(struct region_table *regions, struct region *region,
		      struct registration *registration)
{
	struct ownership *ownership = malloc(sizeof(*ownership));

	if (!ownership)
		return false;
	*ownership = (struct ownership){ registration, regions, region, region->handle };
	list_add(&ownership->in_registration, &registration->owners);
	list_add(&ownership->in_region, &region->registrations);
	return true;
}

/* A later store may replace pages that were pinned read-only; only gmm.ko sees that. */
static bool accepts_readonly(const struct region *region)
{
	return (region->flags & GMM_ADOPT_READONLY) && region->handle;
}

/* Failure is normal, as for a file on disk or memory that other code has registered. */
static void try_register(struct region_table *regions, struct region *region, uint64_t start,
			 uint64_t end)
{
	struct device *device = regions->gmm->device;
	struct registration *registration;
	int ret;

	if (!worth_registering(regions, start, end) || would_copy_a_file(region, start, end))
		return;
	registration = malloc(sizeof(*registration));
	if (!registration)
		return;

	*registration = (struct registration){
		.device = device,
		.pages = { align_down(start, regions->page), align_up(end, regions->page) },
		.start = start,
		.end = end,
	};
	ret = pin(registration);
	if (ret && ret != -EEXIST && accepts_readonly(region)) {
		registration->readonly = true;
		ret = pin(registration);
	}
	if (ret) {
		free(registration);
		return;
	}
	device_get(device);
	registration->counters = counters_open(device->name);
	counter_add(registration->counters, GMM_COUNTER_REGISTERED,
		    registration->pages.end - registration->pages.start);
	span_insert(&by_pages, &registration->pages);
	list_init(&registration->owners);
	if (!add_owner(regions, region, registration))
		release_if_unused(registration);
}

/* Returns whether gmm.ko reports that its pages are still those at its address. */
static bool is_known_valid(struct registration *registration)
{
	struct ownership *ownership;

	list_for_each_entry(ownership, &registration->owners, in_registration)
		if (ownership->handle &&
		    track_valid(&ownership->regions->gmm->tracker, ownership->handle))
			return true;
	return false;
}

/* Registers the pages that are at its address now. */
static bool renew(struct registration *registration)
{
	if (registration->jobs)
		return false;
	unpin(registration);
	registration->lost = pin(registration);
	if (registration->lost)
		leave_tree(registration);
	return !registration->lost;
}

/*
 * Shares other contexts' registration. It must be inside @region, which validates it from now on,
 * and may be the last to keep it.
 */
static bool try_share(struct region_table *regions, struct region *region,
		      struct registration *registration)
{
	return !owner_in(regions, registration) && !list_empty(&registration->owners) &&
	       registration->start >= region->span.start && registration->end <= region->span.end &&
	       (!registration->readonly || accepts_readonly(region)) &&
	       (is_known_valid(registration) || renew(registration)) &&
	       add_owner(regions, region, registration);
}

void registration_put(struct registration *registration)
{
	pthread_mutex_lock(&lock);
	registration->jobs--;
	release_if_unused(registration);
	pthread_mutex_unlock(&lock);
}

void region_unregister(struct region_table *regions, struct region *region)
{
	struct ownership *ownership;

	while ((ownership = list_pop(&region->registrations, struct ownership, in_region))) {
		pthread_mutex_lock(&lock);
		list_del(&ownership->in_registration);
		release_if_unused(ownership->registration);
		pthread_mutex_unlock(&lock);
		free(ownership);
	}
	region->registered = false;
}

/* One that the cache would not keep must be released by its owner's gmm_free(). */
static bool can_lend(struct region_table *regions, const struct region *owner,
		     const struct registration *registration, bool write)
{
	return owner && regcache_admits(regions, owner) &&
	       track_valid(&regions->gmm->tracker, owner->handle) &&
	       !(write && registration->readonly);
}

/* Copies the first registration in the range, and finds its owner in this context. */
static bool peek(const struct region_table *regions, uint64_t start, uint64_t end,
		 struct registration *copy, struct region **owner)
{
	struct registration *found;

	pthread_mutex_lock(&lock);
	found = first_in(start, end);
	if (found) {
		*copy = *found;
		*owner = owner_in(regions, found);
	}
	pthread_mutex_unlock(&lock);
	return found;
}

/* Removes this context's stale registrations, and idle ones that would split @region's. */
static void remove_conflicts(struct region_table *regions, struct region *region, bool borrow)
{
	uint64_t start = region->span.start, end = region->span.end;
	bool write = !(region->flags & GMM_ADOPT_READONLY);
	struct registration other;
	struct region *owner;

	for (uint64_t at = start; peek(regions, at, end, &other, &owner); at = other.pages.end) {
		bool overlaps = other.start < end && other.end > start;
		bool serves = borrow && other.start <= start && other.end >= end &&
			      !(write && other.readonly);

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
	pthread_mutex_lock(&lock);
	while ((other = first_in(at, end))) {
		if (owner_in(regions, other) != region && other->start < end &&
		    other->end > region->span.start && !try_share(regions, region, other))
			region->registered = false;
		try_register(regions, region, at, other->pages.start);
		at = other->pages.end;
	}
	try_register(regions, region, at, end);
	pthread_mutex_unlock(&lock);
}

size_t registration_get(struct region_table *regions, struct region *region, const void *addr,
			size_t size, bool write, bool borrow, struct registration **out)
{
	uint64_t start = (uintptr_t)addr, end = start + size;
	struct registration *found;

	*out = NULL;
	pthread_mutex_lock(&regions->lock);
	region_register(regions, region, borrow);

	pthread_mutex_lock(&lock);
	found = first_in(start, end);
	if (found && start < found->start) {
		end = min_u64(end, found->start);
	} else if (found && start >= found->end) {
		end = min_u64(end, found->pages.end);
	} else if (found) {
		const struct region *owner = owner_in(regions, found);

		end = min_u64(end, found->end);
		if (owner == region || (borrow && can_lend(regions, owner, found, write))) {
			found->jobs++;
			*out = found;
		}
	}
	pthread_mutex_unlock(&lock);
	pthread_mutex_unlock(&regions->lock);
	return end - start;
}
