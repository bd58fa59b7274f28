// SPDX-License-Identifier: MIT
#include <string.h>

#include "storage/id.h"
#include "storage/tcache.h"

#define SHELVES 32
#define SLOTS 8
#define BOX_BITS 4

/* It keeps a block only of the size that it saw last, so sizes that never repeat pass by. */
struct box {
	size_t size;
	struct block *block;
};

struct shelf {
	struct spinlock lock; /* guards the rest */
	unsigned int nr_slots;
	struct storage *slots[SLOTS];
	struct box boxes[2][1 << BOX_BITS];
} __attribute__((aligned(2 * CACHE_LINE))); /* CPUs fetch lines in pairs */

struct stash {
	_Atomic uint32_t stocked[2]; /* for each place, the shelves that may have a block */
	struct shelf shelves[SHELVES];
};

static struct box *box_for(struct shelf *shelf, enum gmm_place place, size_t size)
{
	return &shelf->boxes[place][hash_u64(size) >> (64 - BOX_BITS)];
}

struct storage *stash_take(struct gmm *gmm, enum gmm_place place, size_t size, struct block **block)
{
	unsigned int lane = counter_lane();
	struct shelf *shelf = &gmm->stash->shelves[lane % SHELVES];
	struct box *box = box_for(shelf, place, size);
	struct storage *s = NULL;

	*block = NULL;
	spin_lock(&shelf->lock);
	if (shelf->nr_slots)
		s = shelf->slots[--shelf->nr_slots];
	if (box->size == size) {
		*block = box->block;
		box->block = NULL;
	}
	spin_unlock(&shelf->lock);
	if (*block)
		counter_add_in_lane(gmm->counters, lane, used_counter(place), size);
	return s;
}

/* Under the shelf's lock. Returns the block that has no room: @block, another, or NULL. */
static struct block *keep(struct stash *stash, unsigned int number, enum gmm_place place,
			  struct block *block)
{
	struct box *box = box_for(&stash->shelves[number], place, block->size);
	struct block *old = box->block;

	if (box->size != block->size && !old) {
		box->size = block->size;
		return block;
	}
	*box = (struct box){ block->size, block };
	if (!(load_relaxed(&stash->stocked[place]) & 1U << number))
		stash->stocked[place] |= 1U << number;
	return old;
}

void stash_put(struct gmm *gmm, struct storage *s)
{
	unsigned int lane = counter_lane(), number = lane % SHELVES;
	struct shelf *shelf = &gmm->stash->shelves[number];
	struct pool *pool = gmm->pools[s->place];
	struct block *block = s->block;
	bool idle = pool_recycles(pool, block) && fence_passed(&block->fence) &&
		    track_valid(&gmm->tracker, load_relaxed(&block->segment->handle));

	if (idle) {
		store_relaxed(&block->owner, 0);
		block->fence = block->inherited = (struct fence){};
		block_poison(block);
		counter_add_in_lane(gmm->counters, lane, used_counter(s->place), -block->size);
	}

	spin_lock(&shelf->lock);
	if (idle)
		block = keep(gmm->stash, number, s->place, block);
	if (shelf->nr_slots < SLOTS && !id_exhausted(s)) {
		shelf->slots[shelf->nr_slots++] = s;
		s = NULL;
	}
	spin_unlock(&shelf->lock);

	if (block && idle)
		pool_free_counted(pool, block);
	else if (block)
		pool_free(pool, block);
	if (s)
		id_return(s);
}

/* Under the shelf's lock, so that whoever sees its bit clear finds the blocks in the pool. */
static void empty_boxes(struct gmm *gmm, unsigned int number, enum gmm_place place)
{
	struct box *boxes = gmm->stash->shelves[number].boxes[place];

	for (struct box *box = boxes; box < boxes + (1 << BOX_BITS); box++) {
		if (box->block)
			pool_free_counted(gmm->pools[place], box->block);
		*box = (struct box){};
	}
	gmm->stash->stocked[place] &= ~(1U << number);
}

void stash_drain(struct gmm *gmm, enum gmm_place place)
{
	for (uint32_t left = gmm->stash->stocked[place]; left; left &= left - 1) {
		unsigned int number = __builtin_ctz(left);

		spin_lock(&gmm->stash->shelves[number].lock);
		empty_boxes(gmm, number, place);
		spin_unlock(&gmm->stash->shelves[number].lock);
	}
}

int stash_create(struct stash **out)
{
	*out = aligned_alloc(_Alignof(struct stash), sizeof(**out));
	if (!*out)
		return no_memory();
	memset(*out, 0, sizeof(**out));
	return 0;
}

void stash_destroy(struct gmm *gmm)
{
	struct stash *stash = gmm->stash;

	if (!stash)
		return;
	stash_drain(gmm, GMM_HOST);
	stash_drain(gmm, GMM_DEVICE);
	for (struct shelf *shelf = stash->shelves; shelf < stash->shelves + SHELVES; shelf++)
		while (shelf->nr_slots)
			id_return(shelf->slots[--shelf->nr_slots]);
	free(stash);
}
