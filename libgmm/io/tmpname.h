/* SPDX-License-Identifier: MIT */
/*
 * A save's hidden files are named .gmm-MOUNT-TOKEN-RANDOM.SUFFIX, which tells whether their owner
 * is still running: it holds a lock on byte TOKEN of the directory. The kernel keeps a directory's
 * locks itself, so they need no support from the mount, and other machines do not see them. MOUNT
 * is a hash of the boot id and the device.
 */
#ifndef IO_TMPNAME_H
#define IO_TMPNAME_H

#include "io/dir.h"

#define TMP_SUFFIX ".tmp"
#define JOURNAL_SUFFIX ".commit"

enum owner_state {
	OWNER_ALIVE,
	OWNER_DEAD,
	OWNER_UNKNOWN, /* it may be on another machine */
};

/* Locks a new token, which no child inherits. tmpname_end() must follow, also on failure. */
int tmpname_begin(struct dir *dir);
void tmpname_end(struct dir *dir);

/* Makes a unique hidden name. */
int tmpname_create(const struct dir *dir, const char *suffix, char name[NAME_MAX + 1]);
bool tmpname_matches(const char *name, const char *suffix);
enum owner_state tmpname_owner(const struct dir *dir, const char *name);
/* Returns whether the file's owner is dead, or is unknown and has not changed it for a day. */
bool tmpname_is_abandoned(const struct dir *dir, const char *name);

/* Removes abandoned temporary files, and sets @dir->has_journals. */
void tmpname_sweep(struct dir *dir);

#endif /* IO_TMPNAME_H */
