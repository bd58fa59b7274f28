/* SPDX-License-Identifier: MIT */
/* The pipeline from tensors to a file or to memory. */
#ifndef SAVE_PIPELINE_H
#define SAVE_PIPELINE_H

#include "save/gather.h"

/* A range of an input. It starts on a chunk boundary, unless it has no checksums. */
struct write_extent {
	const struct tensor_input *input;
	uint64_t from, size;
	char *sums; /* where the digits of its checksums go, or NULL */
};

/* Counts what has been written, for a gmm_progress_fn. */
struct save_progress {
	gmm_progress_fn fn;
	void *arg;
	uint64_t done, total;
};

/* Where the bytes go. With neither a file nor memory, only the checksums are computed. */
struct save_sink {
	int fd; /* or -1 */
	char *memory;
	enum memory_kind kind; /* of @memory */
	bool sequential; /* each write starts where the last one ended */
	bool write_back; /* an fsync() will follow */
	bool recheck; /* the checksums are already there, and must come out the same */
	bool background; /* leave half of the threads to the application */
	struct save_progress *progress; /* or NULL */
};

/* Writes @ranges consecutively from @offset on. The caller keeps their memory alive. */
int save_write_extents(struct gmm *gmm, const struct save_sink *sink, uint64_t offset,
		       const struct write_extent *ranges, size_t count);

#endif /* SAVE_PIPELINE_H */
