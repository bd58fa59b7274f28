/* SPDX-License-Identifier: MIT */
/*
 * The ranges of an arena that a sleep has discarded, and that are not known to have been written
 * since.
 *
 * A wake fills them with SCAN_MARK. Anyone may overwrite that unseen, so the first read through gmm
 * waits for the device and searches the memory. What has no mark left is forgotten, and from then
 * on costs nothing.
 */
#ifndef STREAM_UNWRITTEN_H
#define STREAM_UNWRITTEN_H

#include "pool/arena.h"
#include "storage/storage.h"

struct arena_read {
	struct gmm_arena *arena;
	uint64_t start, end;
	/* How far the reader goes is unknown: check all that it may reach, except scratch. */
	bool whole;
};

/* Returns the arena that a held storage is in, or NULL. */
static inline struct gmm_arena *unwritten_arena_of(struct storage *s)
{
	const struct block *block = storage_owner(s)->block;

	return block ? block->segment->arena : NULL;
}

/* What the parts of a discarded range have in common. */
struct discarded {
	gmm_id owner; /* the storage that it is in */
	uint64_t reach; /* a pointer at or after this address may be used to read it */
	bool scratch;
};

/* @name may be NULL. */
int unwritten_add(struct gmm_arena *arena, uint64_t start, uint64_t end,
		  const struct discarded *what, const char *name);
/* Removes these addresses. It can fail only if they are in the middle of a range. */
int unwritten_remove(struct gmm_arena *arena, uint64_t start, uint64_t end);
/*
 * Returns -ENODATA, and names them, if a read meets marked ranges. The arenas cannot sleep
 * meanwhile.
 */
int unwritten_check(const struct arena_read *reads, size_t count);

#endif /* STREAM_UNWRITTEN_H */
