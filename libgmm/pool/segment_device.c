// SPDX-License-Identifier: MIT
/*
 * GPU segments. With virtual memory management (VMM), a segment is an address reservation that
 * gets physical memory in chunks. Without it, a segment is one plain allocation. An
 * arena is of the first kind on the host backend too.
 */
#include "pool/segment.h"

/* Only a whole chunk can be released, and each costs four driver calls in its lifetime. */
#define MAX_CHUNK (64 * MIB)

/* One physical allocation, mapped into a segment. */
struct chunk {
	struct span span; /* in segment.chunks */
	uint64_t handle; /* from create_physical() */
};

static uint64_t capacity(const struct device *device)
{
	return device->capacity;
}

static int plain_create(const struct segment_source *source, struct segment *segment, size_t size,
			void **addr)
{
	return source->device->memory->alloc(source->device, size, addr);
}

static void plain_destroy(const struct segment_source *source, struct segment *segment)
{
	source->device->memory->free(source->device, segment_start(segment));
}

const struct segment_ops segment_plain_ops = {
	.capacity = capacity,
	.create = plain_create,
	.destroy = plain_destroy,
};

static int add_chunk(const struct segment_source *source, struct segment *segment, char *addr,
		     size_t size)
{
	struct device *device = source->device;
	struct chunk *chunk = malloc(sizeof(*chunk));
	int ret;

	if (!chunk)
		return no_memory();
	ret = device->memory->create_physical(device, size, source->physical_flags, &chunk->handle);
	if (ret)
		goto err_free;
	ret = device->memory->map(device, addr, size, chunk->handle, true);
	if (ret)
		goto err_release;
	chunk->span = (struct span){ (uintptr_t)addr, (uintptr_t)addr + size };
	span_insert(&segment->chunks, &chunk->span);
	segment->bytes += size;
	return 0;

err_release:
	device->memory->release_physical(device, chunk->handle);
err_free:
	free(chunk);
	return ret;
}

static void vmm_decommit(const struct segment_source *source, struct segment *segment, char *addr,
			 size_t size)
{
	struct device *device = source->device;
	struct span *span;

	while ((span = span_find(segment->chunks, NULL, (uintptr_t)addr, (uintptr_t)addr + size))) {
		struct chunk *chunk = container_of(span, struct chunk, span);
		size_t bytes = span->end - span->start;

		device->memory->unmap(device, (void *)(uintptr_t)span->start, bytes);
		device->memory->release_physical(device, chunk->handle);
		span_remove(&segment->chunks, span);
		segment->bytes -= bytes;
		free(chunk);
	}
}

static int vmm_commit(const struct segment_source *source, struct segment *segment, char *addr,
		      size_t size)
{
	size_t most = align_up(MAX_CHUNK, source->granule);
	int ret = 0;

	for (size_t at = 0; at < size && !ret; at += most)
		ret = add_chunk(source, segment, addr + at, min_u64(size - at, most));
	if (ret)
		vmm_decommit(source, segment, addr, size);
	return ret;
}

static int vmm_create(const struct segment_source *source, struct segment *segment, size_t size,
		      void **addr)
{
	int ret = source->device->memory->reserve(source->device, NULL, size + 2 * segment->guard,
						  addr);

	if (!ret)
		*addr = (char *)*addr + segment->guard;
	return ret;
}

static bool vmm_vacate(const struct segment_source *source, struct segment *segment)
{
	vmm_decommit(source, segment, segment_start(segment), segment_size(segment));
	return true;
}

static void vmm_destroy(const struct segment_source *source, struct segment *segment)
{
	vmm_vacate(source, segment);
	source->device->memory->unreserve(source->device, segment_start(segment) - segment->guard,
					  segment_size(segment) + 2 * segment->guard);
}

const struct segment_ops segment_vmm_ops = {
	.capacity = capacity,
	.create = vmm_create,
	.destroy = vmm_destroy,
	.vacate = vmm_vacate,
	.commit = vmm_commit,
	.decommit = vmm_decommit,
};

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
