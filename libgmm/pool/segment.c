// SPDX-License-Identifier: MIT
#include <sys/mman.h>

#include "core/poison.h"
#include "pool/segment.h"

/* Only a whole chunk can be given back, and each costs four driver calls to map. */
#define MAX_CHUNK (64 * MIB)

static int create_host(const struct segment_source *source, size_t size, struct segment *segment,
		       void **addr)
{
	const struct host_layout layout = { size, source->granule, source->guard,
					    source->dontfork };
	struct device *device = source->device;
	uint32_t range_flags;
	uint64_t handle;
	int ret;

	/* Where the driver will not pin it, copies are staged. */
	if (device->is_gpu)
		device_map_pinned(device, layout, addr, &segment->pinning);
	segment->memory = segment->pinning ? MEMORY_PINNED : MEMORY_PAGEABLE;
	ret = segment->pinning ? 0 : host_map(device, &layout, addr);
	if (ret)
		return ret;
	poison(*addr, size);
	/* The mapping is the driver's, and not ours to change or to track. */
	if (segment->pinning == PINNING_ALLOCATED)
		return 0;
	/* Nothing promises that the driver leaves this alone. */
	if (segment->pinning && !source->dontfork)
		madvise(*addr, size, MADV_DOFORK);

	/* Only a bug in the application changes these pages, so tracking is not worth a failure. */
	if (source->tracker && !track_range(source->tracker, (uintptr_t)*addr, size,
					    HOST_POOL_LABEL, &handle, &range_flags))
		segment->handle = handle;
	return 0;
}

static int create_sparse(const struct segment_source *source, size_t size, void **addr)
{
	int ret = source->device->memory->reserve(source->device, NULL, size + 2 * source->guard,
						  addr);

	if (!ret)
		*addr = (char *)*addr + source->guard;
	return ret;
}

int segment_create(const struct segment_source *source, size_t size, struct segment **out)
{
	struct segment *segment = calloc(1, sizeof(*segment));
	void *addr;
	int ret;

	if (!segment)
		return no_memory();
	segment->memory = MEMORY_DEVICE;
	if (source->kind == SEGMENT_HOST)
		ret = create_host(source, size, segment, &addr);
	else if (source->kind == SEGMENT_SOLID)
		ret = source->device->memory->alloc(source->device, size, &addr);
	else
		ret = create_sparse(source, size, &addr);
	if (ret) {
		free(segment);
		return ret;
	}

	segment->span = (struct span){ (uintptr_t)addr, (uintptr_t)addr + size };
	segment->bytes = source->kind == SEGMENT_SPARSE ? 0 : size;
	list_init(&segment->blocks);
	*out = segment;
	return 0;
}

static void vacate_host(const struct segment_source *source, struct segment *segment)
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

/* Once part of it has been unmapped, any of it may be somebody else's and is left alone. */
static bool still_ours(const struct segment *segment)
{
	return segment->stale != STALE_UNMAPPED;
}

bool segment_vacate(const struct segment_source *source, struct segment *segment)
{
	char *start = segment_start(segment);

	if (source->kind == SEGMENT_SOLID || segment->pinning == PINNING_ALLOCATED)
		return false;
	if (source->kind == SEGMENT_SPARSE) {
		segment_unmap(source, segment, start, segment_size(segment));
		return true;
	}
	vacate_host(source, segment);
	segment->bytes = 0;
	return still_ours(segment) && mmap(start, segment_size(segment), PROT_NONE,
					   MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == start;
}

void segment_destroy(const struct segment_source *source, struct segment *segment)
{
	size_t size = segment_size(segment), guard = segment->fixed ? 0 : source->guard;
	struct device *device = source->device;
	char *start = segment_start(segment);

	switch (source->kind) {
	case SEGMENT_HOST:
		vacate_host(source, segment);
		if (segment->pinning == PINNING_ALLOCATED)
			device->memory->free_pinned(device, start);
		else if (still_ours(segment))
			host_unmap(start, size, guard);
		break;
	case SEGMENT_SOLID:
		device->memory->free(device, start);
		break;
	case SEGMENT_SPARSE:
		segment_unmap(source, segment, start, size);
		device->memory->unreserve(device, start - guard, size + 2 * guard);
		break;
	}
	free(segment->fixed);
	free(segment);
}

int segment_map(const struct segment_source *source, struct segment *segment, char *addr, size_t size)
{
	size_t most = align_up(MAX_CHUNK, source->granule);

	for (size_t at = 0; at < size; at += most) {
		size_t bytes = min_u64(size - at, most);
		struct span *chunk = malloc(sizeof(*chunk));
		int ret = chunk ? source->device->memory->map(source->device, addr + at, bytes) :
				  no_memory();

		if (ret) {
			free(chunk);
			segment_unmap(source, segment, addr, size);
			return ret;
		}
		*chunk = (struct span){ (uintptr_t)addr + at, (uintptr_t)addr + at + bytes };
		span_insert(&segment->chunks, chunk);
		segment->bytes += bytes;
	}
	return 0;
}

void segment_unmap(const struct segment_source *source, struct segment *segment, char *addr, size_t size)
{
	struct span *chunk;

	while ((chunk = span_find(segment->chunks, NULL, (uintptr_t)addr,
				  (uintptr_t)addr + size))) {
		size_t bytes = chunk->end - chunk->start;

		source->device->memory->unmap(source->device, (void *)(uintptr_t)chunk->start,
					      bytes);
		span_remove(&segment->chunks, chunk);
		segment->bytes -= bytes;
		free(chunk);
	}
}

static const struct span *chunk_at(const struct segment *segment, uint64_t addr)
{
	return span_find(segment->chunks, NULL, addr, addr + 1);
}

char *segment_chunk_end(const struct segment *segment, const char *addr)
{
	return (char *)(uintptr_t)chunk_at(segment, (uintptr_t)addr)->end;
}

size_t segment_whole_chunks(const struct segment *segment, const char *addr, size_t size,
			    char **start)
{
	uint64_t from = (uintptr_t)addr, to = from + size;
	const struct span *first = chunk_at(segment, from), *last = chunk_at(segment, to - 1);

	if (first->start < from)
		from = first->end;
	if (last->end > to)
		to = last->start;
	*start = (char *)(uintptr_t)from;
	return from < to ? to - from : 0;
}

int segment_revalidate(const struct segment_source *source, struct segment *segment)
{
	uint64_t handle = segment->handle;
	int verdict;

	if (segment->stale != FATE_ALIVE || track_valid(source->tracker, handle))
		return segment->stale;

	verdict = track_revalidate(source->tracker, &handle);
	if (verdict < 0)
		return verdict;
	if (verdict == GMM_VERDICT_SAME)
		return FATE_ALIVE;

	/* The driver may have other pages than the CPU now. Staged copies are right either way. */
	segment->memory = MEMORY_PAGEABLE;
	segment->handle = handle;
	if (verdict != GMM_VERDICT_UNKNOWN)
		segment->stale = verdict == GMM_VERDICT_UNMAPPED ? STALE_UNMAPPED : STALE_REPLACED;
	return segment->stale;
}
