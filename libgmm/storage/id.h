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
#pragma GCC visibility pop

/* Returns the slot of @id, or NULL if there is none. The slot may have a newer id. */
static inline struct storage *id_slot(gmm_id id)
{
	struct storage *chunk = load_acquire(&id_chunks[(id >> ID_CHUNK_BITS) % ID_CHUNKS]);

	return chunk ? chunk + id % ID_CHUNK_SLOTS : NULL;
}

/* Returns a new id of slot 0, for a capture's scratch. The generation's low bit is the place. */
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

/* Called once per process. Returns 0 or pthread_atfork()'s error. */
int id_init(void);
int id_alloc_slot(struct storage **out);
void id_free_slot(struct storage *s);

/*
 * Returns the next slot, after @previous or from the start, that @gmm has or had last; or NULL.
 * Another context may take a free one at any moment.
 */
struct storage *id_next_slot(const struct gmm *gmm, const struct storage *previous);
/* Invalidates and frees every slot of a closing context. Passes their uses to @free_uses. */
void id_forget(struct gmm *gmm, void (*free_uses)(struct use *uses));

#endif /* STORAGE_ID_H */
