/* SPDX-License-Identifier: MIT */
/*
 * A *segment* is one stretch of addresses that a pool has from the system or
 * the driver. The pool serialises all calls on its segments.
 */
#ifndef POOL_SEGMENT_H
#define POOL_SEGMENT_H

#include "core/span.h"
#include "storage/storage.h"

/* What gmm.ko calls a segment's range. */
#define HOST_POOL_LABEL "(host pool)"

enum segment_kind {
	SEGMENT_HOST, /* one mapping, one registration and one range in gmm.ko */
	SEGMENT_SOLID, /* one allocation on a GPU */
	SEGMENT_SPARSE, /* a reservation on a GPU, which gets its memory in *chunks* */
};

/* Where a pool's segments come from. */
struct segment_source {
	struct device *device;
	struct tracker *tracker; /* NULL if they are not tracked */
	enum segment_kind kind;
	size_t granule; /* divides every size */
	size_t guard; /* inaccessible bytes on either side of each */
	bool dontfork;
};

struct segment {
	struct span span;
	size_t bytes; /* that have memory behind them */
	struct span *chunks;
	enum pinning pinning;
	enum fate stale;

	/* Read without a lock. */
	_Atomic enum memory_kind memory;
	_Atomic uint64_t handle; /* 0 unless it is tracked */

	/* The pool's. */
	struct zone *zone;
	struct gmm_arena *fixed; /* if it is an arena */
	struct list link;
	struct list blocks;
	struct span *index;
	bool unusable;
	bool purged; /* then gmm.ko only watches it */
};

/* A sparse one starts without memory. */
int segment_create(const struct segment_source *source, size_t size, struct segment **out);
/* Gives all memory back. Returns whether the addresses are still ours, and now fault. */
bool segment_vacate(const struct segment_source *source, struct segment *segment);
void segment_destroy(const struct segment_source *source, struct segment *segment);

/* Puts chunks behind all of a stretch that has none, or changes nothing. */
int segment_map(const struct segment_source *source, struct segment *segment, char *addr, size_t size);
/* Gives back every chunk that overlaps the stretch. */
void segment_unmap(const struct segment_source *source, struct segment *segment, char *addr, size_t size);
/* The longest part of a stretch that consists of whole chunks: its size, and *@start. */
size_t segment_whole_chunks(const struct segment *segment, const char *addr, size_t size,
			    char **start);
/* The end of the chunk at @addr. */
char *segment_chunk_end(const struct segment *segment, const char *addr);

/* Asks the module about any event since the last call. Returns an enum fate or an errno. */
int segment_revalidate(const struct segment_source *source, struct segment *segment);

static inline char *segment_start(const struct segment *segment)
{
	return (char *)(uintptr_t)segment->span.start;
}

static inline size_t segment_size(const struct segment *segment)
{
	return segment->span.end - segment->span.start;
}

#endif /* POOL_SEGMENT_H */
