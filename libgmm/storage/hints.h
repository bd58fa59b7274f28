/* SPDX-License-Identifier: MIT */
/*
 * A hash table that is read without a lock and may be wrong either way: it can
 * forget an entry, and can return one that has just been removed. The reader
 * checks what it gets, and has a slower way to look. Writers are serialised by
 * the owner.
 */
#ifndef STORAGE_HINTS_H
#define STORAGE_HINTS_H

#include "core/util.h"

#define HINT_PROBES 16

struct hint {
	_Atomic uint64_t hash; /* 0 while unused */
	void *_Atomic value;
};

struct hint_table {
	size_t mask;
	struct hint_table *older; /* a reader may still be in it */
	void *allocation;
	struct hint *slots;
};

struct hints {
	struct hint_table *_Atomic table;
	size_t count;
};

void hints_add(struct hints *hints, uint64_t hash, void *value);
void hints_remove(struct hints *hints, uint64_t hash, const void *value);
void hints_release(struct hints *hints);

/* @hash is not 0. */
static inline void *hints_find(struct hints *hints, uint64_t hash)
{
	struct hint_table *table = load_acquire(&hints->table);

	for (size_t i = 0; table && i < HINT_PROBES; i++) {
		struct hint *hint = &table->slots[(hash + i) & table->mask];

		if (load_acquire(&hint->hash) == hash)
			return load_acquire(&hint->value);
	}
	return NULL;
}

#endif /* STORAGE_HINTS_H */
