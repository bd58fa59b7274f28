/* SPDX-License-Identifier: MIT */
/*
 * A save's hidden files are named .gmm-MOUNT-TOKEN-RANDOM.SUFFIX, which tells whether their owner
 * still runs. While it does, it holds a lock on byte TOKEN of the folder. The kernel keeps a
 * directory's locks itself, so they need no support from the mount, and other machines do not see
 * them: MOUNT is a hash of the boot id and the device.
 */
#ifndef IO_TMPNAME_H
#define IO_TMPNAME_H

#include "io/dir.h"

#define DRAFT_SUFFIX ".tmp"
#define JOURNAL_SUFFIX ".commit"

enum owner_state {
	OWNER_ALIVE,
	OWNER_DEAD,
	OWNER_UNKNOWN, /* it may be on another machine */
};

/* Takes the folder's token. temporary_end() follows, also on failure. No child inherits it. */
int temporary_begin(struct folder *folder);
void temporary_end(struct folder *folder);

/* A hidden name that nobody else has. */
int temporary_name(const struct folder *folder, const char *suffix, char name[NAME_MAX + 1]);
bool is_temporary(const char *name, const char *suffix);
enum owner_state temporary_owner(const struct folder *folder, const char *name);
/* Whether its owner is dead; or unknown, and has not changed it for a day. */
bool temporary_is_abandoned(const struct folder *folder, const char *name);

/* Removes abandoned drafts, and sets @folder->has_journals. */
void temporary_sweep(struct folder *folder);

#endif /* IO_TMPNAME_H */
