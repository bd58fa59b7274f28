// SPDX-License-Identifier: MIT
/* Host segments. Each is one mapping, one CUDA registration and one range in gmm.ko. */
#include <sys/mman.h>

#include "core/limits.h"
#include "core/poison.h"
#include "pool/segment.h"

/* The label of a segment's range in gmm.ko. */
#define HOST_POOL_LABEL "(host pool)"

static int create(const struct segment_source *source, struct segment *segment, size_t size,
		  void **addr)
{
	const struct host_layout layout = { size, source->granule, source->guard,
					    source->dontfork };
	struct device *device = source->device;
	uint32_t range_flags;
	uint64_t handle;
	int ret;

	/* If the driver cannot pin it, copies are staged. */
	if (device->is_gpu)
		device_map_pinned(device, layout, addr, &segment->pinning);
	segment->memory = segment->pinning ? MEMORY_PINNED : MEMORY_PAGEABLE;
	ret = segment->pinning ? 0 : host_map(device, &layout, addr);
	if (ret)
		return ret;
	poison(*addr, size);
	/* The driver owns the mapping, so it is neither changed nor tracked. */
	if (segment->pinning == PINNING_ALLOCATED)
		return 0;
	/* The driver may have set MADV_DONTFORK. */
	if (segment->pinning && !source->dontfork)
		madvise(*addr, size, MADV_DOFORK);

	/* Only an application bug changes these pages, so a failure to track is ignored. */
	if (source->tracker && !track_range(source->tracker, (uintptr_t)*addr, size,
					    HOST_POOL_LABEL, &handle, &range_flags))
		segment->handle = handle;
	return 0;
}

int segment_revalidate(const struct segment_source *source, struct segment *segment)
{
	uint64_t handle = segment->handle;
	int verdict;

	if (segment->stale != STALE_NONE || track_valid(source->tracker, handle))
		return segment->stale;

	verdict = track_revalidate(source->tracker, &handle);
	if (verdict < 0)
		return verdict;
	if (verdict == GMM_VERDICT_SAME)
		return STALE_NONE;

	/* The driver may now have other pages than the CPU. Staged copies are always correct. */
	segment->memory = MEMORY_PAGEABLE;
	segment->handle = handle;
	if (verdict != GMM_VERDICT_UNKNOWN)
		segment->stale = verdict == GMM_VERDICT_UNMAPPED ? STALE_UNMAPPED : STALE_REPLACED;
	return segment->stale;
}

static void untrack_and_unpin(const struct segment_source *source, struct segment *segment)
{
	if (segment->handle) {
		segment_revalidate(source, segment);
		track_release(source->tracker, segment->handle);
		segment->handle = 0;
	}
	if (segment->pinning == PINNING_REGISTERED) {
		source->device->memory->unpin(source->device, segment_start(segment));
		segment->pinning = PINNING_NONE;
	}
	unpoison(segment_start(segment), segment->bytes);
}

/* Once part of it has been unmapped, any of it may belong to another mapping. */
static bool still_ours(const struct segment *segment)
{
	return segment->stale != STALE_UNMAPPED;
}

static void destroy(const struct segment_source *source, struct segment *segment)
{
	untrack_and_unpin(source, segment);
	if (segment->pinning == PINNING_ALLOCATED)
		source->device->memory->free_pinned(source->device, segment_start(segment));
	else if (still_ours(segment))
		host_unmap(segment_start(segment), segment_size(segment), segment->guard);
}

static bool vacate(const struct segment_source *source, struct segment *segment)
{
	char *start = segment_start(segment);

	if (segment->pinning == PINNING_ALLOCATED)
		return false;
	untrack_and_unpin(source, segment);
	segment->bytes = 0;
	return still_ours(segment) && mmap(start, segment_size(segment), PROT_NONE,
					   MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == start;
}

/* khugepaged would fill the hole again if a page next to it is in use. */
static void drop_pages(struct segment *segment, void *start, size_t size)
{
	madvise(segment_start(segment), segment_size(segment), MADV_NOHUGEPAGE);
	madvise(start, size, MADV_DONTNEED);
	segment->purged = true;
}

/*
 * gmm.ko's pin would keep the discarded pages, and the module would report the whole range
 * as replaced. So a range that is only watched takes the place of the pinned one. The old
 * range is released after it has seen the discard: that event sends graphs to the new one.
 */
static void unpin_and_discard(const struct segment_source *source, struct segment *segment,
			      void *start, size_t size)
{
	uint64_t spare;

	if (track_watch(source->tracker, segment->span.start, segment_size(segment),
			HOST_POOL_LABEL, &spare))
		return;
	if (segment_revalidate(source, segment) == STALE_NONE) {
		drop_pages(segment, start, size);
		/* Without an event nothing was discarded, as under mlockall(). */
		segment->purged = !track_valid(source->tracker, segment->handle);
		if (segment->purged)
			spare = atomic_exchange(&segment->handle, spare);
	}
	track_release(source->tracker, spare);
}

static void discard(const struct segment_source *source, struct segment *segment, char *addr,
		    size_t size)
{
	/* A GPU would go on using the old pages of a segment that is registered with CUDA. */
	if (segment->pinning)
		return;
	if (segment->handle && !segment->purged)
		unpin_and_discard(source, segment, addr, size);
	/* After an unmap the addresses may belong to another mapping. */
	else if (!segment->handle || !track_stale(source->tracker, segment->handle))
		drop_pages(segment, addr, size);
}

static uint64_t capacity(const struct device *device)
{
	return limits_memory();
}

const struct segment_ops segment_host_ops = {
	.capacity = capacity,
	.create = create,
	.destroy = destroy,
	.vacate = vacate,
	.discard = discard,
};
