/* SPDX-License-Identifier: MIT */
/*
 * The pipeline from a checkpoint's files to memory.
 *
 * Host storage is in huge pages and is read in place, since page faults are otherwise most of a
 * load.
 *
 * A GPU is reached through pinned buffers; see io/transfer.h and upload.c.
 */
#ifndef LOAD_PIPELINE_H
#define LOAD_PIPELINE_H

#include "checkpoint/shard.h"
#include "context/context.h"

/* A slice of a tensor: of every @period bytes of its data, the @size bytes from @start on. */
struct byte_slice {
	uint64_t period, start, size;
};

/* A slice of a tensor with data, and the dense memory that it is read into. */
struct read_target {
	const struct entry *entry;
	struct byte_slice slice;
	char *dst; /* NULL if it is only verified */
	uint32_t dtype;
	bool on_gpu;
	/* The slice is only faulted in and verified, in a mapping that has the entry at @dst. */
	bool mapped;
};

/* Returns how many bytes of the slice are before @offset. */
static inline uint64_t slice_bytes_before(const struct byte_slice *slice, uint64_t offset)
{
	uint64_t within = offset % slice->period;

	return offset / slice->period * slice->size +
	       min_u64(within - min_u64(within, slice->start), slice->size);
}

static inline struct byte_slice slice_whole(const struct entry *entry)
{
	return (struct byte_slice){ max_u64(entry->size, 1), 0, entry->size };
}

/*
 * Sorts the targets, and fills them using the flags and the callback of @opts. The caller keeps
 * their memory alive. Sets *@wrote once any of them may have been written.
 */
int load_read_targets(struct gmm *gmm, struct read_target *targets, size_t count,
		      const struct gmm_load_opts *opts, bool *wrote);

#endif /* LOAD_PIPELINE_H */
