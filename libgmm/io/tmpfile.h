/* SPDX-License-Identifier: MIT */
/*
 * A temporary file that becomes a checkpoint file or a trace. Where the mount allows, it has no
 * name until it is complete, so that a killed process leaves nothing behind.
 */
#ifndef IO_TMPFILE_H
#define IO_TMPFILE_H

#include <sys/stat.h>

#include "io/dir.h"

struct tmp_file {
	int fd; /* or -1 */
	char name[NAME_MAX + 1]; /* what tmpfile_discard() would remove, or empty */
};

/*
 * Creates the file with the mode and the owners of @like, unless that is all zeroes. @name is its
 * final name, which it gets at once if the mount refuses rename.
 */
int tmpfile_open(struct tmp_file *tmp, const struct dir *dir, const char *name,
		 const struct stat *like);
/* Waits for the disk, if the directory is durable and the file is open. */
int tmpfile_sync(const struct tmp_file *tmp, const struct dir *dir);
/* Closes a synced file, and gives it a temporary name if it has none. */
int tmpfile_close(struct tmp_file *tmp, const struct dir *dir);
/* Gives a closed file its final name. It can still be discarded. */
int tmpfile_rename(struct tmp_file *tmp, const struct dir *dir, const char *name);
void tmpfile_discard(struct tmp_file *tmp, const struct dir *dir);

static inline void tmpfile_keep(struct tmp_file *tmp)
{
	tmp->name[0] = '\0';
}

#endif /* IO_TMPFILE_H */
