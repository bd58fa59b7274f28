/* SPDX-License-Identifier: MIT */
/* The folder that a save writes into, and what its mount can do. */
#ifndef FILE_FOLDER_H
#define FILE_FOLDER_H

#include <limits.h>
#include <stdbool.h>

struct folder {
	int fd;
	bool durable; /* whether to wait for the disk; the caller sets it */
	bool in_place; /* the mount refuses rename */
	bool sequential; /* each write must start where the last one ended */
};

/* On failure @folder->fd is -1. */
int folder_open(struct folder *folder, const char *path);
/* Makes the names in it durable, or its own name. */
int folder_sync(const struct folder *folder);
int folder_sync_parent(const struct folder *folder);
/* False only if the name is certainly free. */
bool folder_has(const struct folder *folder, const char *name);

/* Keeps the commits of several saves apart, as far as the mount has locks. */
void folder_lock(const struct folder *folder);
void folder_unlock(const struct folder *folder);

/* A hidden name that nobody else has. */
int temporary_name(char name[NAME_MAX + 1]);

#endif /* FILE_FOLDER_H */
