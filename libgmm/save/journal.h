/* SPDX-License-Identifier: MIT */
/*
 * A commit to a model's folder has a *journal*, a hidden file with two jobs.
 *
 * It is the lock. A save creates its own and then lists the folder, and backs off if it sees that of
 * another running save. Of two that do so at once, at least one sees the other.
 *
 * It lists the shards that the commit will add or remove, before it touches any. After a kill those
 * that the index does not name are garbage, and no other file is.
 */
#ifndef SAVE_JOURNAL_H
#define SAVE_JOURNAL_H

#include "io/backoff.h"
#include "io/dir.h"
#include "json/jansson.h"

/* All zeroes is one that is not locked. */
struct journal {
	char name[NAME_MAX + 1];
	int fd;
	json_t *shards;
	bool keep; /* garbage remains, for a later save to remove */
};

/* Returns -EEXIST if another save keeps the lock. journal_unlock() follows, also on failure. */
int journal_lock(struct journal *journal, const struct folder *folder, struct backoff *backoff);
void journal_unlock(struct journal *journal, const struct folder *folder);

/* Removes the shards of abandoned journals, except the keys of @indexed. */
int journal_recover(const struct journal *journal, const struct folder *folder,
		    const json_t *indexed);

/* Lists the shard @name, which is now the file @current; or is yet to be written, if that is NULL. */
int journal_add(struct journal *journal, const struct folder *folder, const char *name,
		const char *current);
/* Stores the list, once. */
int journal_write(struct journal *journal, const struct folder *folder);

#endif /* SAVE_JOURNAL_H */
