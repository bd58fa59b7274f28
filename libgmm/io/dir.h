/* SPDX-License-Identifier: MIT */
/* The directory that a save writes into, and what its mount can do. */
#ifndef IO_DIR_H
#define IO_DIR_H

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>

#include "core/list.h"

struct dir {
	int fd;
	bool durable; /* set by the caller: whether to wait for the disk */
	bool in_place; /* the mount refuses rename */
	bool sequential; /* each write must start where the last one ended */
	bool has_journals; /* at the time it was opened */
	uint32_t mount; /* part of the names of its temporary files; 0 if unknown */
	uint64_t token; /* likewise */
	struct list link; /* in the list of directories that hold a token */
};

/* Also removes the temporary files of killed saves. On failure @dir->fd is -1. */
int dir_open(struct dir *dir, const char *path);
void dir_close(struct dir *dir);
/* Makes the directory's entries durable. */
int dir_sync(const struct dir *dir);
/* Makes the directory's own name durable. */
int dir_sync_parent(const struct dir *dir);
/* Returns false only if the name is certainly unused. */
bool dir_has(const struct dir *dir, const char *name);

/*
 * Closes a file that is about to be removed. rclone uploads one that was never written only after
 * close() has returned, which would bring its name back; so such a file gets a byte first.
 */
void dir_close_unwanted(const struct dir *dir, int fd);

/* Sets @dir->in_place and @dir->sequential. */
int dir_probe_mount(struct dir *dir);
/* Returns whether @err means that the mount does not support the call. */
bool dir_is_refusal(int err);

#endif /* IO_DIR_H */
