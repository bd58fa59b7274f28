/* SPDX-License-Identifier: MIT */
/* The folder that a save writes into, and what its mount can do. */
#ifndef IO_DIR_H
#define IO_DIR_H

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>

#include "core/list.h"

struct folder {
	int fd;
	bool durable; /* whether to wait for the disk; the caller sets it */
	bool in_place; /* the mount refuses rename */
	bool sequential; /* each write must start where the last one ended */
	bool has_journals; /* when it was opened */
	uint32_t mount; /* these name its temporary files; either is 0 if it is unknown */
	uint64_t token;
	struct list link; /* among those that hold a token */
};

/* Also removes the drafts of killed saves. On failure @folder->fd is -1. */
int folder_open(struct folder *folder, const char *path);
void folder_close(struct folder *folder);
/* Makes the names in it durable, or its own name. */
int folder_sync(const struct folder *folder);
int folder_sync_parent(const struct folder *folder);
/* False only if the name is certainly free. */
bool folder_has(const struct folder *folder, const char *name);

#endif /* IO_DIR_H */
