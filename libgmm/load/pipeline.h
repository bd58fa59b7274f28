/* SPDX-License-Identifier: MIT */
/* The pipeline from a checkpoint's files to memory. */
#ifndef LOAD_PIPELINE_H
#define LOAD_PIPELINE_H

#include "checkpoint/shard.h"
#include "context/context.h"

/* Of every @period bytes of a tensor's data, the @size from @start on. */
struct cut {
	uint64_t period, start, size;
};

/* Bytes of a tensor with data, and where they go, densely. */
struct target {
	const struct entry *entry;
	struct cut cut;
	char *dst; /* NULL if they are only to be verified */
	uint32_t dtype;
	bool on_gpu;
};

/* How many bytes before @offset are taken. */
static inline uint64_t cut_before(const struct cut *cut, uint64_t offset)
{
	uint64_t within = offset % cut->period;

	return offset / cut->period * cut->size +
	       min_u64(within - min_u64(within, cut->start), cut->size);
}

static inline struct cut cut_whole(const struct entry *entry)
{
	return (struct cut){ max_u64(entry_bytes(entry), 1), 0, entry_bytes(entry) };
}

/*
 * Sorts the targets, and fills them as the flags and the callback of @opts say. The
 * caller keeps their memory. *@wrote is set once any may have been written.
 */
int read_targets(struct gmm *gmm, struct target *targets, size_t count,
		 const struct gmm_load_opts *opts, bool *wrote);

#endif /* LOAD_PIPELINE_H */
