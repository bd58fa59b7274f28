// SPDX-License-Identifier: MIT
#include "pool/heap.h"

/* How many blocks of a bin are compared before a fit is good enough. */
#define BIN_TRIES 8

static unsigned int bin_of(size_t size)
{
	unsigned int log = 63 - __builtin_clzll(size);

	return log << HEAP_SUB_BITS | (size >> (log - HEAP_SUB_BITS) & ((1 << HEAP_SUB_BITS) - 1));
}

/* Returns the first non-empty bin at or after @bin, or HEAP_BINS. */
static unsigned int occupied_from(const struct heap *heap, unsigned int bin)
{
	for (; bin < HEAP_BINS; bin = align_up(bin + 1, 64)) {
		uint64_t above = heap->occupied[bin / 64] >> bin % 64;

		if (above)
			return bin + __builtin_ctzll(above);
	}
	return HEAP_BINS;
}

void heap_init(struct heap *heap)
{
	for (size_t i = 0; i < HEAP_BINS; i++)
		list_init(&heap->bins[i]);
}

void heap_remove(struct block *block)
{
	unsigned int bin = bin_of(block->size);
	struct heap *heap = block->heap;

	list_del(&block->link);
	if (list_empty(&heap->bins[bin]))
		heap->occupied[bin / 64] &= ~(1ULL << bin % 64);
	if (block->fence.heap == heap)
		span_remove(&heap->by_ticket, &block->node);
	heap->bytes -= block->size;
	heap->dirty -= block_dirty(block);
	block->heap = NULL;
}

static struct block *neighbour(const struct block *block, struct list *link,
			       const struct heap *heap)
{
	struct block *other;

	if (link == &block->segment->blocks)
		return NULL;
	other = container_of(link, struct block, neighbours);
	return other->heap == heap ? other : NULL;
}

struct block *heap_prev_neighbour(const struct block *block, const struct heap *heap)
{
	return neighbour(block, block->neighbours.prev, heap);
}

struct block *heap_next_neighbour(const struct block *block, const struct heap *heap)
{
	return neighbour(block, block->neighbours.next, heap);
}

static void merge(struct block *block, struct block *other)
{
	if (!other)
		return;
	heap_remove(other);
	list_del(&other->neighbours);
	if (other->addr < block->addr) {
		block->addr = other->addr;
		block->clean_head = other->clean_head;
	} else {
		block->clean_tail = other->clean_tail;
	}
	block->size += other->size;
	block->fence.ticket = max_u64(block->fence.ticket, other->fence.ticket);
	free(other);
}

struct block *heap_insert(struct heap *heap, struct block *block)
{
	unsigned int bin;
	size_t dirty;

	merge(block, heap_prev_neighbour(block, heap));
	merge(block, heap_next_neighbour(block, heap));

	bin = bin_of(block->size);
	dirty = block_dirty(block);
	list_add(&block->link, dirty ? &heap->bins[bin] : heap->bins[bin].prev);
	heap->dirty += dirty;
	heap->occupied[bin / 64] |= 1ULL << bin % 64;
	if (block->fence.heap == heap) {
		block->node = (struct span){ block->fence.ticket, block->fence.ticket + 1 };
		span_insert(&heap->by_ticket, &block->node);
	}
	heap->size_bound = max_u64(heap->size_bound, block->size);
	heap->bytes += block->size;
	block->heap = heap;
	return block;
}

static struct block *best_in(struct list *bin, size_t size, size_t tries)
{
	struct block *block, *best = NULL;

	list_for_each_entry(block, bin, link) {
		if (block->size >= size && (!best || block->size < best->size))
			best = block;
		if (block->size == size || !--tries)
			break;
	}
	return best;
}

struct block *heap_fit(struct heap *heap, size_t size)
{
	unsigned int own = bin_of(size), above;
	struct block *block = best_in(&heap->bins[own], size, BIN_TRIES);

	if (block)
		return block;
	above = occupied_from(heap, own + 1);
	return above < HEAP_BINS ? best_in(&heap->bins[above], size, BIN_TRIES) :
				   best_in(&heap->bins[own], size, SIZE_MAX);
}

struct block *heap_next(struct heap *heap, const struct block *after)
{
	unsigned int bin = after ? bin_of(after->size) : 0;

	if (after && after->link.next != &heap->bins[bin])
		return container_of(after->link.next, struct block, link);
	bin = occupied_from(heap, bin + !!after);
	return bin < HEAP_BINS ? list_first(&heap->bins[bin], struct block, link) : NULL;
}

struct block *heap_first_from(struct heap *heap, size_t size)
{
	unsigned int bin = occupied_from(heap, bin_of(size));

	return bin < HEAP_BINS ? list_first(&heap->bins[bin], struct block, link) : NULL;
}

/* Returns the last non-empty bin, or else the first. */
static struct list *top_bin(struct heap *heap)
{
	for (size_t word = ARRAY_SIZE(heap->occupied); word--;)
		if (heap->occupied[word])
			return &heap->bins[64 * word + 63 - __builtin_clzll(heap->occupied[word])];
	return &heap->bins[0];
}

size_t heap_largest(struct heap *heap)
{
	struct list *bin = top_bin(heap);
	struct block *block;
	size_t largest = 0;

	/* The bound avoids repeated scans of many blocks of equal size. */
	list_for_each_entry(block, bin, link) {
		largest = max_u64(largest, block->size);
		if (largest == heap->size_bound)
			break;
	}
	heap->size_bound = largest;
	return largest;
}

struct block *heap_oldest(struct heap *heap)
{
	struct span *node = span_find(heap->by_ticket, NULL, 0, UINT64_MAX);

	return node ? container_of(node, struct block, node) : NULL;
}

static struct block *add_block(struct segment *segment, char *addr, size_t size, struct list *after)
{
	struct block *block = malloc(sizeof(*block));

	if (block) {
		*block = (struct block){ addr, size, segment };
		list_add(&block->neighbours, after);
	}
	return block;
}

struct block *heap_create_block(struct segment *segment, char *addr, size_t size)
{
	return add_block(segment, addr, size, segment->blocks.prev);
}

bool heap_split_block(struct block *block, size_t size, struct heap *heap)
{
	struct block *rest;

	if (size == block->size)
		return true;
	rest = add_block(block->segment, block->addr + size, block->size - size,
			 &block->neighbours);
	if (!rest)
		return false;
	rest->fence = block->fence;
	rest->clean_head = block->clean_head - min_u64(block->clean_head, size);
	rest->clean_tail = min_u64(block->clean_tail, rest->size);
	block->size = size;
	heap_insert(heap, rest);
	return true;
}
