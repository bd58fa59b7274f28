/* SPDX-License-Identifier: MIT */
/* The one pipeline between a file and memory, in either direction. */
#ifndef FILE_TRANSFER_H
#define FILE_TRANSFER_H

#include "storage/context.h"

/* A stretch of the file, and the memory that matches it. */
struct extent {
	uint64_t offset, size;
	char *addr;
	bool on_gpu;
};

/* @extents follow each other in the file without a gap. The caller keeps their memory. */
int transfer(struct gmm *gmm, int fd, bool write, const struct extent *extents, size_t count);

#endif /* FILE_TRANSFER_H */
