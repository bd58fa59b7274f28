/* SPDX-License-Identifier: MIT */
/*
 * A segment is one address range that a pool has from the system or the driver. The pool
 * serialises all calls on its segments.
 *
 * struct segment_ops is implemented for host memory, and for device memory with and without CUDA's
 * VMM.
 */
#ifndef POOL_SEGMENT_H
#define POOL_SEGMENT_H

#include "context/context.h"

/* Where a pool's segments come from. */
struct segment_source {
	const struct segment_ops *ops;
	struct device *device;
	struct tracker *tracker; /* NULL if they are not tracked */
	size_t granule; /* every size is a multiple of this */
	size_t guard; /* inaccessible bytes on either side of each */
	uint32_t physical_flags; /* enum physical_flags */
	bool dontfork;
};

struct segment {
	struct span span;
	size_t guard;
	size_t bytes; /* that are backed by memory */
	struct span *chunks; /* of a sparse segment */
	enum pinning pinning;
	enum stale_reason stale;

	/* Read without a lock. */
	_Atomic enum memory_kind memory;
	_Atomic uint64_t handle; /* 0 unless it is tracked */

	/* Managed by the pool. */
	struct zone *zone;
	struct gmm_arena *arena; /* if it is one */
	struct list link;
	struct list blocks;
	struct span *index;
	bool unusable; /* its pages have changed, so its free blocks are not reused */
	bool purged; /* pages were discarded, so gmm.ko watches it without a pin */
};

struct segment_ops {
	/* Returns how much of this kind of memory there is. */
	uint64_t (*capacity)(const struct device *device);
	int (*create)(const struct segment_source *source, struct segment *segment, size_t size,
		      void **addr);
	void (*destroy)(const struct segment_source *source, struct segment *segment);
	/* Optional. Releases all memory. Returns whether the addresses stay reserved, and fault. */
	bool (*vacate)(const struct segment_source *source, struct segment *segment);

	/* Only for sparse segments. Backs all of a range that has no memory, or changes nothing. */
	int (*commit)(const struct segment_source *source, struct segment *segment, char *addr,
		      size_t size);
	/* Only for sparse segments. Releases every chunk that overlaps the range. */
	void (*decommit)(const struct segment_source *source, struct segment *segment, char *addr,
			 size_t size);
	/* Only for host segments. Tries to release whole pages, which fault in again when used. */
	void (*discard)(const struct segment_source *source, struct segment *segment, char *addr,
			size_t size);
};

extern const struct segment_ops segment_host_ops, segment_plain_ops, segment_vmm_ops;

/* A sparse segment starts as addresses without memory. */
static inline bool segments_are_sparse(const struct segment_source *source)
{
	return source->ops->commit;
}

/*
 * @addr is NULL, or the start of a reservation for a sparse segment, which then has no guards.
 * Takes ownership of that reservation on success.
 */
int segment_create(const struct segment_source *source, void *addr, size_t size,
		   struct segment **out);
void segment_destroy(const struct segment_source *source, struct segment *segment);

/* Returns the size, and sets *@start, of the longest part of a range that is whole chunks. */
size_t segment_whole_chunks(const struct segment *segment, const char *addr, size_t size,
			    char **start);
/* Returns the end of the chunk that contains @addr. */
char *segment_chunk_end(const struct segment *segment, const char *addr);

/* Asks gmm.ko about events since the last call. Returns an enum stale_reason or an errno. */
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
