/* SPDX-License-Identifier: MIT */
/*
 * A segment is cut into *blocks*, whose bookkeeping lies outside the memory
 * since the CPU cannot touch a GPU's. A block is either in use or in a *heap*.
 * Neighbours in one heap merge. The pool's lock guards all of this.
 *
 * Each stream has a heap for blocks that only its own queued work still needs.
 * A *fence* is a point in that work.
 */
#ifndef POOL_HEAP_H
#define POOL_HEAP_H

#include "pool/segment.h"

#define POOL_ALIGN 256

/* 16 bins to each power of two. */
#define HEAP_SUB_BITS 4
#define HEAP_BINS (64 << HEAP_SUB_BITS)

struct heap {
	size_t bytes;
	size_t size_bound; /* no block is larger */
	struct span *by_ticket; /* the blocks of a stream's heap */
	_Atomic uint64_t passed; /* the last ticket that its stream is known to have finished */
	size_t dirty; /* the sum of block_dirty() */
	uint64_t occupied[HEAP_BINS / 64];
	struct list bins[HEAP_BINS];
};

struct fence {
	struct heap *heap; /* NULL in a fence that holds nothing back */
	uint64_t ticket;
};

struct block {
	char *addr;
	size_t size;
	struct segment *segment;
	_Atomic gmm_id owner; /* the user's to set, and to clear */
	bool scratch; /* in an arena: see GMM_ALLOC_SCRATCH */
	bool deferred; /* it counts in pool.deferred */

	/* The last work that uses it without a hold. In use, under its storage's lock. */
	struct fence fence;
	/* What the last tenant left of that. It does not change while the block is in use. */
	struct fence inherited;

	size_t clean_head, clean_tail; /* purged bytes at each end; 0 while it is in use */
	struct heap *heap; /* NULL while it is in use */
	struct list neighbours; /* by address, within the segment */
	struct list link; /* in a bin; in use, among the pool's unindexed blocks if it is one */
	struct span node; /* in the segment's index otherwise; or in its heap's @by_ticket */
};

static inline bool fence_passed(const struct fence *fence)
{
	return !fence->heap || load_acquire(&fence->heap->passed) >= fence->ticket;
}

/* The bytes that a purge has to look at. An empty segment counts in full, so that it is trimmed. */
static inline size_t block_dirty(const struct block *block)
{
	if (block->size == segment_size(block->segment))
		return block->size;
	return block->size - min_u64(block->clean_head + block->clean_tail, block->size);
}

void heap_init(struct heap *heap);
/* Returns the block, which has swallowed its neighbours in @heap. */
struct block *heap_insert(struct heap *heap, struct block *block);
void heap_remove(struct block *block);
/* Close to the smallest block of at least @size bytes, or NULL if there is none. */
struct block *heap_fit(struct heap *heap, size_t size);
size_t heap_largest(struct heap *heap);

/* Of a stream's heap: the block whose fence passes first, or NULL. */
struct block *heap_oldest(struct heap *heap);

/* Of a stream's heap that is not empty: the ticket of its last fence. */
static inline uint64_t heap_last_ticket(const struct heap *heap)
{
	return heap->by_ticket->max_end - 1;
}

/* The first block, in the order of heap_next(), that may have @size bytes; or NULL. */
struct block *heap_first_from(struct heap *heap, size_t size);
/* The block behind @after, or the first if that is NULL. */
struct block *heap_next(struct heap *heap, const struct block *after);

/* @pos may be taken out, as long as no other block of this heap is. */
#define heap_for_each(pos, heap)                          \
	for (struct block *next_ = heap_next(heap, NULL); \
	     ((pos) = next_) && (next_ = heap_next(heap, pos), true);)

/* One that is in use, and that follows the segment's others. */
struct block *heap_create_block(struct segment *segment, char *addr, size_t size);
/* Cuts a block that is in use down to @size, and puts the rest in @heap. False without memory. */
bool heap_split_block(struct block *block, size_t size, struct heap *heap);
/* The neighbour before or behind a block, if that is in @heap. */
struct block *heap_prev_neighbour(const struct block *block, const struct heap *heap);
struct block *heap_next_neighbour(const struct block *block, const struct heap *heap);

#endif /* POOL_HEAP_H */
