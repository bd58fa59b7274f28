// SPDX-License-Identifier: MIT
#include <inttypes.h>
#include <string.h>

#include "device/scan.h"
#include "storage/id.h"
#include "stream/unwritten.h"
#include "stream/wait.h"

#define MAX_NAMED 6

struct unwritten_range {
	struct span span;
	struct discarded what;
	char name[]; /* may be empty */
};

#define range_of(pos) container_of(pos, struct unwritten_range, span)

/* The caller of each static function holds the arena's unwritten_lock. */

static int insert(struct gmm_arena *arena, uint64_t start, uint64_t end,
		  const struct discarded *what, const char *name)
{
	struct unwritten_range *range = malloc(sizeof(*range) + strlen(name) + 1);

	if (!range)
		return no_memory();
	range->span = (struct span){ start, end };
	range->what = *what;
	memcpy(range->name, name, strlen(name) + 1);
	span_insert(&arena->unwritten, &range->span);
	arena->has_unwritten = true;
	return 0;
}

static int cut(struct gmm_arena *arena, uint64_t start, uint64_t end)
{
	struct span *span;

	while (start < end && (span = span_find(arena->unwritten, NULL, start, end))) {
		const struct unwritten_range *range = range_of(span);

		if (span->start < start && span->end > end &&
		    insert(arena, end, span->end, &range->what, range->name))
			return -ENOMEM;
		span_remove(&arena->unwritten, span);
		if (span->start < start) {
			*span = (struct span){ span->start, start };
		} else if (span->end > end) {
			*span = (struct span){ end, span->end };
		} else {
			free(range_of(span));
			continue;
		}
		span_insert(&arena->unwritten, span);
	}
	arena->has_unwritten = arena->unwritten;
	return 0;
}

int unwritten_add(struct gmm_arena *arena, uint64_t start, uint64_t end,
		  const struct discarded *what, const char *name)
{
	return with_lock(&arena->unwritten_lock,
			 cut(arena, start, end) ?: insert(arena, start, end, what, name ?: ""));
}

int unwritten_remove(struct gmm_arena *arena, uint64_t start, uint64_t end)
{
	return with_lock(&arena->unwritten_lock, cut(arena, start, end));
}

static int add_suspects(const struct arena_read *read, scan_vec *suspects)
{
	struct span *span;
	int ret = 0;

	for (uint64_t at = read->start;
	     !ret && (span = span_find(read->arena->unwritten, NULL, at, UINT64_MAX));) {
		const struct unwritten_range *range = range_of(span);
		const uint64_t start =
			read->whole ? span->start : max_u64(span->start, read->start);
		const uint64_t end = read->whole ? span->end : min_u64(span->end, read->end);

		if (read->whole ? range->what.reach >= read->end : start >= end)
			break;
		at = span->end;
		if (load_acquire(&id_slot(range->what.owner)->live) != range->what.owner)
			ret = cut(read->arena, span->start, span->end);
		else if (!(read->whole && range->what.scratch))
			ret = vec_push(suspects, (struct scan_range){ (char *)(uintptr_t)start,
								      end - start });
	}
	return ret;
}

static int by_range(const void *left, const void *right)
{
	const struct scan_range *a = left, *b = right;

	return compare((uintptr_t)a->addr, (uintptr_t)b->addr) ?: compare(a->size, b->size);
}

/* Many of a graph's pointers may be in one range. */
static void drop_repeats(scan_vec *suspects)
{
	size_t kept = 0;

	vec_sort(suspects, by_range);
	for (size_t i = 0; i < suspects->count; i++)
		if (!kept || by_range(&suspects->at[kept - 1], &suspects->at[i]))
			suspects->at[kept++] = suspects->at[i];
	suspects->count = kept;
}

static void describe(struct gmm_arena *arena, const struct unwritten_range *range)
{
	const struct storage *owner = id_slot(range->what.owner);
	const uint64_t size = range->span.end - range->span.start;

	error_append("%s", error_length() ? ", " : "");
	if (*range->name)
		error_append("\"%.160s\"", range->name);
	else if (with_lock((struct spinlock *)&owner->lock,
			   owner->id == range->what.owner && owner->size == size))
		error_append("%.300s", name_of(arena->gmm, range->what.owner));
	else
		error_append("%" PRIu64 " bytes at %#" PRIx64 " in %.260s", size, range->span.start,
			     name_of(arena->gmm, range->what.owner));
}

static int report_marked(struct gmm_arena *arena, const scan_vec *suspects)
{
	const struct span *previous = NULL;
	size_t marked = 0;

	for (size_t i = 0; i < suspects->count; i++) {
		const uint64_t start = (uintptr_t)suspects->at[i].addr;
		struct span *span = span_find(arena->unwritten, NULL, start, start + 1);

		if (!suspects->at[i].result || span == previous)
			continue;
		previous = span;
		if (!marked)
			error_set("%s", "");
		if (marked++ < MAX_NAMED)
			describe(arena, range_of(span));
	}
	if (!marked)
		return 0;
	if (marked > MAX_NAMED)
		error_append(" and %zu more", marked - MAX_NAMED);
	error_append(
		" %s discarded by a sleep, and not wholly written since; refill %s, or declare %s",
		marked > 1 ? "were" : "was", marked > 1 ? "them" : "it",
		marked > 1 ? "them" : "it");
	return -ENODATA;
}

static int check_arena(struct gmm_arena *arena, const struct arena_read *reads, size_t count)
{
	struct device *device = arena->gmm->device;
	scan_vec suspects = {};
	int ret = 0;

	for (size_t i = 0; i < count && !ret; i++)
		ret = reads[i].arena == arena ? add_suspects(&reads[i], &suspects) : 0;
	drop_repeats(&suspects);
	if (!ret && suspects.count) {
		ret = stream_wait_device(arena->gmm) ?:
			      device_scan(device, device->is_gpu, SCAN_MARKS, &suspects);
		if (ret) {
			error_prefix("cannot tell whether discarded memory has been written");
		} else {
			ret = report_marked(arena, &suspects);
			for (size_t i = 0; i < suspects.count; i++)
				if (!suspects.at[i].result)
					cut(arena, (uintptr_t)suspects.at[i].addr,
					    (uintptr_t)suspects.at[i].addr + suspects.at[i].size);
		}
	}
	free(suspects.at);
	return ret;
}

int unwritten_check(const struct arena_read *reads, size_t count)
{
	int ret = 0;

	for (size_t i = 0; i < count && !ret; i++) {
		struct gmm_arena *arena = reads[i].arena;

		/* The first read of each arena checks all of them, so later runs find nothing. */
		if (!i || arena != reads[i - 1].arena)
			ret = with_lock(&arena->unwritten_lock,
					check_arena(arena, reads + i, count - i));
	}
	return ret;
}
