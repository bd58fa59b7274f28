/* SPDX-License-Identifier: MIT */
/*
 * Direct I/O for durable saves, whose data has to reach the disk in any case.
 *
 * Large saves write directly, except for the pages that two writes share.
 */
#ifndef SAVE_DIRECT_H
#define SAVE_DIRECT_H

#include "core/util.h"

struct save_direct {
	int fd; /* -1 if the save is buffered */
	size_t align;
	atomic_bool refused;
};

/* Opens @direct if it suits a write of @size bytes at @offset of the file @fd. */
void save_direct_open(struct save_direct *direct, int fd, uint64_t offset, uint64_t size);
void save_direct_close(struct save_direct *direct);
/* @data must be as far from an aligned address as @offset is. @fd is the buffered descriptor. */
int save_direct_write(struct save_direct *direct, int fd, const char *data, size_t size,
		      uint64_t offset);

#endif /* SAVE_DIRECT_H */
