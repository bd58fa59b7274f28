/* SPDX-License-Identifier: MIT */
/*
 * A *draft* is a new file that no reader looks at yet. Where the mount allows,
 * it has no name until it is whole, so that a kill leaves nothing behind.
 */
#ifndef IO_TMPFILE_H
#define IO_TMPFILE_H

#include <sys/stat.h>

#include "io/dir.h"

struct draft {
	int fd; /* or -1 */
	char name[NAME_MAX + 1]; /* what draft_discard() would remove, or empty */
};

/*
 * It gets the mode and the owners of @like, unless that is all zeroes. @name is its
 * final one, which it has at once if the mount refuses rename.
 */
int draft_open(struct draft *draft, const struct folder *folder, const char *name,
	       const struct stat *like);
/* Waits for the disk, if the folder is durable and the draft open. */
int draft_sync(const struct draft *draft, const struct folder *folder);
/* Comes after that, and leaves it with a name. */
int draft_close(struct draft *draft, const struct folder *folder);
/* Gives a closed draft its final name. It can still be discarded. */
int draft_rename(struct draft *draft, const struct folder *folder, const char *name);
void draft_discard(struct draft *draft, const struct folder *folder);

static inline void draft_keep(struct draft *draft)
{
	draft->name[0] = '\0';
}

#endif /* IO_TMPFILE_H */
