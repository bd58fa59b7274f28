// SPDX-License-Identifier: MIT
/* The host memory that keeps a sleeping arena's contents, and the copies to and from it. */
#include <string.h>
#include <sys/mman.h>

#include "core/limits.h"
#include "sleep/sleep.h"

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

/*
 * Smaller extents share a backup, up to this size. So one is never much larger than what it keeps.
 */
#define SHARED_BACKUP (2 * MIB)
/* The CPU copies in such parts, so that no two threads fault on one huge page. */
#define CPU_PART (4 * MIB)

#define backup_of(pos) container_of(pos, struct sleep_backup, span)

static size_t backup_size(const struct sleep_backup *backup)
{
	return align_up(backup->span.end - backup->span.start, page_size());
}

static int add_backup(struct gmm_arena *arena, uint64_t start, uint64_t end,
		      struct sleep_backup **out)
{
	struct device *device = arena->gmm->device;
	struct sleep_backup *backup = calloc(1, sizeof(*backup));
	struct host_layout layout = { .dontfork = true };
	int ret = 0;

	if (!backup)
		return no_memory();
	backup->span = (struct span){ start, end };
	layout.size = backup_size(backup);
	layout.align =
		layout.size < limits_huge_page_size() ? page_size() : limits_huge_page_size();
	/* If the driver cannot pin it, copies are staged. */
	if (!device->is_gpu ||
	    device_map_pinned(device, layout, (void **)&backup->memory, &backup->pinning))
		ret = host_map(device, &layout, (void **)&backup->memory);
	if (ret) {
		free(backup);
		return fail_in(ret, "cannot allocate a backup of %zu bytes", layout.size);
	}
	span_insert(&arena->sleep->backups, &backup->span);
	arena->sleep->backup_bytes += layout.size;
	*out = backup;
	return 0;
}

static struct sleep_backup *find_backup(const struct sleep_state *state,
					const struct extent *extent)
{
	struct span *span;

	span_for_each(span, state->backups, extent->start, extent->start + 1)
		if (span->end >= extent->end &&
		    (backup_of(span)->requested ||
		     span->end - span->start <= extent->end - extent->start + SHARED_BACKUP))
			return backup_of(span);
	return NULL;
}

static bool needs_backup(const struct extent *extent)
{
	return extent->contents == GMM_KEEP && !extent->backup && !extent->entry;
}

int sleep_assign_backups(struct gmm_arena *arena, extent_vec *extents, bool requested)
{
	for_each_extent(extent, extents) {
		const struct extent *last = extent, *end = extents->at + extents->count;
		int ret = 0;

		if (!needs_backup(extent))
			continue;
		extent->backup = find_backup(arena->sleep, extent);
		while (last + 1 < end && needs_backup(last + 1) &&
		       last[1].start - last->end < page_size() &&
		       last[1].end - extent->start <= SHARED_BACKUP && !extent->backup)
			last++;
		if (!extent->backup)
			ret = add_backup(arena, extent->start, last->end, &extent->backup);
		if (ret)
			return ret;
		if (requested && !extent->backup->requested && !extent->backup->pinning)
			madvise(extent->backup->memory, backup_size(extent->backup),
				MADV_POPULATE_WRITE);
		extent->backup->requested |= requested;
	}
	return 0;
}

void sleep_trim_backups(struct gmm_arena *arena, bool all)
{
	struct sleep_state *state = arena->sleep;
	struct span *span, *next;

	for_each_extent(extent, &state->extents)
		if (extent->backup)
			extent->backup->used = true;
	for (span = span_find(state->backups, NULL, 0, UINT64_MAX); span; span = next) {
		struct sleep_backup *backup = backup_of(span);
		const bool keep = backup->used || (backup->requested && !all);

		next = span_find(state->backups, span, 0, UINT64_MAX);
		backup->used = false;
		if (keep)
			continue;
		span_remove(&state->backups, span);
		state->backup_bytes -= backup_size(backup);
		device_unmap_pinned(arena->gmm->device, backup->memory, backup_size(backup),
				    backup->pinning);
		free(backup);
	}
}

/* Both are in address order. */
static void find_unchanged(extent_vec *extents, const extent_vec *before)
{
	size_t i = 0;

	for_each_extent(extent, extents) {
		for (; extent->has_digest && i < before->count &&
		       before->at[i].start <= extent->start;
		     i++) {
			const struct extent *old = &before->at[i];

			if (old->start == extent->start && old->end == extent->end && old->saved &&
			    old->has_digest && old->digest == extent->digest) {
				extent->backup = old->backup;
				extent->saved = true;
			}
		}
	}
}

int sleep_compare(struct gmm_arena *arena, extent_vec *extents)
{
	struct device *device = arena->gmm->device;
	scan_vec ranges = {};
	size_t next = 0;
	int ret = 0;

	for_each_extent(extent, extents)
		if (extent->contents == GMM_KEEP && !ret)
			ret = vec_push(&ranges, extent_range(extent));
	if (!ret)
		ret = device_scan(device, device->is_gpu, SCAN_DIGEST, &ranges);
	for_each_extent(extent, extents) {
		extent->has_digest = !ret && extent->contents == GMM_KEEP && next < ranges.count;
		extent->digest = extent->has_digest ? ranges.at[next++].result : 0;
	}
	free(ranges.at);
	find_unchanged(extents, &arena->sleep->extents);
	/* A GPU that is full, or lacks the kernels, must still be able to sleep. */
	return ret == -ENOMEM || ret == -EOPNOTSUPP ? 0 : ret;
}

typedef VEC(struct command) command_vec;

static int add_copy(const struct device *device, command_vec *commands,
		    const struct sleep_backup *backup, uint64_t start, uint64_t end, bool restore)
{
	const enum memory_kind kind = backup->pinning ? MEMORY_PINNED : MEMORY_PAGEABLE;
	int ret = 0;

	for (uint64_t size; start < end && !ret; start += size) {
		char *mirror = backup->memory + (start - backup->span.start),
		     *addr = (char *)(uintptr_t)start;
		struct command copy = { COMMAND_COPY, end - start, mirror, addr,
					.copy = { kind, MEMORY_DEVICE } };

		if (restore)
			copy = (struct command){ COMMAND_COPY, end - start, addr, mirror,
						 .copy = { MEMORY_DEVICE, kind } };
		if (!device->is_gpu)
			copy.count = min_u64(copy.count, CPU_PART - (uintptr_t)copy.dst % CPU_PART);
		size = copy.count;
		ret = vec_push(commands, copy);
	}
	return ret;
}

static int copy_on_cpu(void *commands, size_t index)
{
	const struct command *copy = (struct command *)commands + index;

	memcpy(copy->dst, copy->src, copy->count);
	return 0;
}

int sleep_copy(struct gmm_arena *arena, bool restore)
{
	struct sleep_state *state = arena->sleep;
	struct device *device = arena->gmm->device;
	command_vec commands = {};
	uint64_t bytes = 0;
	int ret = 0;

	for_each_extent(extent, &state->extents) {
		const uint64_t start = extent->start;

		if (ret || !extent->backup || extent->saved != restore)
			continue;
		/* Neighbours cross in one copy, with the padding between them. */
		for (bytes += extent->end - start;
		     extent + 1 < state->extents.at + state->extents.count &&
		     extent[1].backup == extent->backup && extent[1].saved == restore &&
		     extent[1].start - extent->end < page_size();
		     extent++)
			bytes += extent[1].end - extent[1].start;
		ret = add_copy(device, &commands, extent->backup, start, extent->end, restore);
	}
	if (!ret)
		ret = device->is_gpu ? device_run(device, commands.at, commands.count) :
				       workers_run(device->workers, commands.count, copy_on_cpu,
						   commands.at);
	free(commands.at);
	if (ret || restore)
		return ret;
	for_each_extent(extent, &state->extents)
		extent->saved = extent->backup;
	state->copied = bytes;
	return 0;
}
