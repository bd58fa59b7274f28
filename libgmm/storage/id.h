/* SPDX-License-Identifier: MIT */
/*
 * The process's table of storages. An id is a slot's index and, above that, the
 * slot's generation. Slot 0 has no storage, and a slot retires before its
 * generation wraps, so no id is 0 and none repeats.
 */
#ifndef STORAGE_ID_H
#define STORAGE_ID_H

#include "storage/storage.h"

#define ID_INDEX_BITS 24
#define ID_CHUNK_BITS 15
#define ID_GENERATION ((gmm_id)1 << ID_INDEX_BITS)
#define ID_CHUNK_SLOTS (1U << ID_CHUNK_BITS)
#define ID_CHUNKS (1U << (ID_INDEX_BITS - ID_CHUNK_BITS))

#pragma GCC visibility push(hidden)
extern struct storage *_Atomic id_chunks[ID_CHUNKS];
extern unsigned int id_fork_count;
#pragma GCC visibility pop

/* The slot that @id has or had, if that exists. It may have another tenant. */
static inline struct storage *id_slot(gmm_id id)
{
	struct storage *chunk = load_acquire(&id_chunks[(id >> ID_CHUNK_BITS) % ID_CHUNKS]);

	return chunk ? chunk + id % ID_CHUNK_SLOTS : NULL;
}

/* The ids of slot 0 stand for the scratch of captures. The lowest bit of the generation is its place. */
gmm_id id_for_scratch(enum gmm_place place);

static inline bool id_is_scratch(gmm_id id)
{
	return id && id % ID_GENERATION == 0;
}

static inline enum gmm_place scratch_place(gmm_id id)
{
	return id & ID_GENERATION ? GMM_DEVICE : GMM_HOST;
}

static inline bool id_exhausted(const struct storage *s)
{
	return s->id > UINT64_MAX - ID_GENERATION;
}

/* How many forks lie between the process that first used the library and this one. */
static inline unsigned int id_forks(void)
{
	return id_fork_count;
}

int id_init(void);
int id_alloc_slot(struct storage **out);
void id_free_slot(struct storage *s);

/* Visits the slots that @gmm has or had last. One may get another tenant at any moment. */
void id_for_each(struct gmm *gmm, void (*visit)(struct gmm *gmm, struct storage *s));
/* Kills and returns every slot of a context that is closing. */
void id_forget(struct gmm *gmm);

#endif /* STORAGE_ID_H */
