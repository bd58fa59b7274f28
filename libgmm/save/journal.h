/* SPDX-License-Identifier: MIT */
/*
 * A commit to a model's directory has a journal, a hidden file that serves two purposes.
 *
 * It is the lock. A save creates its own and then lists the directory, and backs off if it sees the
 * journal of another running save. Of two that do so at once, at least one sees the other.
 *
 * It lists the shards that the commit will add or remove, before it touches any. After a crash,
 * those that the index does not name are garbage, and no other file is.
 */
#ifndef SAVE_JOURNAL_H
#define SAVE_JOURNAL_H

#include "io/backoff.h"
#include "io/dir.h"
#include "json/jansson.h"

/* All zeroes is a journal that is not locked. */
struct journal {
	char name[NAME_MAX + 1];
	int fd;
	json_t *shards;
	bool keep; /* garbage remains, for a later save to remove */
};

/* Returns -EEXIST if another save keeps the lock. journal_unlock() follows, also on failure. */
int journal_lock(struct journal *journal, const struct dir *dir, struct backoff *backoff);
void journal_unlock(struct journal *journal, const struct dir *dir);

/* Removes the shards of abandoned journals, except the keys of @indexed. */
int journal_recover(const struct journal *journal, const struct dir *dir, const json_t *indexed);

/* Adds the shard @name. @current is its present file, or NULL if it is not yet written. */
int journal_add(struct journal *journal, const struct dir *dir, const char *name,
		const char *current);
/* Writes and syncs the list. Call it once. */
int journal_write(struct journal *journal, const struct dir *dir);

#endif /* SAVE_JOURNAL_H */
