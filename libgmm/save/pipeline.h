/* SPDX-License-Identifier: MIT */
/* The pipeline from tensors to a file or to memory. */
#ifndef SAVE_PIPELINE_H
#define SAVE_PIPELINE_H

#include "save/gather.h"

/* Bytes of an input. They start a chunk, unless they have no checksums. */
struct run {
	const struct input *input;
	uint64_t from, size;
	char *sums; /* where the digits of its checksums go, or NULL */
};

/* Counts what has been written, for a gmm_progress_fn. */
struct tally {
	gmm_progress_fn fn;
	void *arg;
	uint64_t done, total;
};

/* With neither a file nor memory, only the checksums are made. */
struct sink {
	int fd; /* or -1 */
	char *memory;
	enum memory_kind kind; /* of @memory */
	bool sequential; /* each write starts where the last one ended */
	bool write_back; /* an fsync() will follow */
	bool recheck; /* the checksums are in place already, and must come out the same */
	bool background; /* leave threads to the application */
	struct tally *tally; /* or NULL */
};

/* Writes @runs one behind the other from @offset on. The caller keeps their memory. */
int emit(struct gmm *gmm, const struct sink *sink, uint64_t offset, const struct run *runs,
	 size_t count);

#endif /* SAVE_PIPELINE_H */
