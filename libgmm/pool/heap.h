/* SPDX-License-Identifier: MIT */
/*
 * A segment is split into blocks. Their metadata is outside the memory, since the CPU cannot access
 * a GPU's. A block is either in use or in a heap, which is a set of free lists by size. Neighbours
 * in the same heap are merged. The pool's lock guards all of this.
 *
 * Each stream has a heap for freed blocks that only its own queued work still needs. A fence is a
 * point in that work.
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
	struct heap *heap; /* NULL if there is nothing to wait for */
	uint64_t ticket;
};

struct block {
	char *addr;
	size_t size;
	struct segment *segment;
	_Atomic gmm_id owner; /* set and cleared by the storage that has it */
	bool scratch; /* in an arena: see GMM_ALLOC_SCRATCH */
	bool deferred; /* it counts in pool.deferred */

	/* The last work that uses it without a hold. While in use, under its storage's lock. */
	struct fence fence;
	/* @fence as the previous owner left it. Constant while the block is in use. */
	struct fence inherited;

	size_t clean_head, clean_tail; /* purged bytes at each end; 0 while it is in use */
	struct heap *heap; /* NULL while it is in use */
	struct list neighbours; /* by address, within the segment */
	struct list link; /* in a bin; or, while in use and not yet indexed, in pool.unindexed */
	struct span node; /* in segment.index once indexed; or in its heap's @by_ticket */
};

static inline bool fence_passed(const struct fence *fence)
{
	return !fence->heap || load_acquire(&fence->heap->passed) >= fence->ticket;
}

/* Returns the bytes that a purge must visit. An empty segment counts in full, to get trimmed. */
static inline size_t block_dirty(const struct block *block)
{
	if (block->size == segment_size(block->segment))
		return block->size;
	return block->size - min_u64(block->clean_head + block->clean_tail, block->size);
}

void heap_init(struct heap *heap);
/* Merges @block with its neighbours in @heap, inserts it, and returns it. */
struct block *heap_insert(struct heap *heap, struct block *block);
void heap_remove(struct block *block);
/* Returns close to the smallest block of at least @size bytes, or NULL. */
struct block *heap_fit(struct heap *heap, size_t size);
size_t heap_largest(struct heap *heap);

/* Returns the block of a stream's heap whose fence passes first, or NULL. */
struct block *heap_oldest(struct heap *heap);

/* Returns the ticket of the last fence in a stream's heap, which must not be empty. */
static inline uint64_t heap_last_ticket(const struct heap *heap)
{
	return heap->by_ticket->max_end - 1;
}

/* Returns the first block, in heap_next() order, that may have @size bytes; or NULL. */
struct block *heap_first_from(struct heap *heap, size_t size);
/* Returns the block after @after, or the first if that is NULL. */
struct block *heap_next(struct heap *heap, const struct block *after);

/* The loop may remove @pos, but no other block of this heap. */
#define heap_for_each(pos, heap)                          \
	for (struct block *next_ = heap_next(heap, NULL); \
	     ((pos) = next_) && (next_ = heap_next(heap, pos), true);)

/* Creates a block that is in use, after the segment's other blocks. */
struct block *heap_create_block(struct segment *segment, char *addr, size_t size);
/* Shrinks a used block to @size, and puts the rest in @heap. Returns false if malloc() fails. */
bool heap_split_block(struct block *block, size_t size, struct heap *heap);
/* Returns the adjacent block at lower addresses, if it is in @heap. */
struct block *heap_prev_neighbour(const struct block *block, const struct heap *heap);
/* Returns the adjacent block at higher addresses, if it is in @heap. */
struct block *heap_next_neighbour(const struct block *block, const struct heap *heap);

#endif /* POOL_HEAP_H */
