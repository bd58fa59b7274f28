/* SPDX-License-Identifier: MIT */
/* The tensors of a checkpoint, as its files describe them. */
#ifndef CHECKPOINT_ENTRY_H
#define CHECKPOINT_ENTRY_H

#include <libgmm.h>

#include "checkpoint/safetensors/format.h"
#include "core/error.h"

struct entry {
	const char *name;
	const int64_t *shape;
	uint32_t dtype, ndim;
	uint64_t offset; /* of its data in the shard's source; 0 for a view */
	uint64_t size; /* of its data; for a view, the size that it would have if dense */
	struct shard *shard;
	const char *sums; /* the digits of its chunks' checksums, or NULL */
	const struct view *view; /* NULL if it has data of its own */
	uint32_t index; /* in the checkpoint */
	uint32_t view_roles; /* what the names of its views say of it; see cast_exempt.c */
	bool unlisted; /* it is no tensor of the file, and only holds the data of its views */
	bool has_crc; /* its data is within one of its shard's @crcs */
};

struct view {
	struct entry entry;
	const struct entry *base;
	struct gmm_tensor tensor; /* with its offset in @base */
	bool tied;
	struct entry *copy; /* if it is tied and is stored under its own name too; else NULL */
};

/* Ties @view to @base, whose rank is at most GMM_MAX_DIMS. Keeps the view's name and shard. */
int entry_tie(struct view *view, const struct entry *base);

/* Checks the chunk at @offset of the entry's data, if it has a checksum. */
int entry_verify(const struct entry *entry, uint64_t offset, const void *chunk, size_t size);

/* A hash table of entries by name. All zeroes is an empty table with no capacity. */
struct entry_table {
	struct entry **slots;
	size_t mask;
};

/* Empties the table, and gives it a capacity of @count. */
int entry_table_reset(struct entry_table *table, size_t count);
/* Returns the slot that has @name, or else the empty one where it belongs. */
struct entry **entry_table_slot(const struct entry_table *table, const char *name);

#endif /* CHECKPOINT_ENTRY_H */
