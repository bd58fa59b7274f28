// SPDX-License-Identifier: MIT
/* How a pool gets memory and gives it back. Static functions run under reserve_lock. */
#include "core/limits.h"
#include "storage/pool.h"

/* A pool grows by an eighth at a time, up to this, or by the request if that is more. */
#define MAX_GROWTH (128 * MIB)
/* How many freed segments keep their addresses, so that a late access faults. */
#define MAX_QUARANTINED 4096

static int check_limit(const struct pool *pool, size_t more)
{
	if (pool->reserved + more > pool->limit)
		return fail(-ENOMEM, "that would take the pool over its limit");
	return 0;
}

static void add_reserved(struct pool *pool, size_t bytes)
{
	pool->reserved += bytes;
	pool->peak_reserved = max_u64(pool->peak_reserved, pool->reserved);
}

/* What to grow by if there is room, when @least would do. */
static size_t ample(const struct pool *pool, size_t least)
{
	uint64_t room = pool->limit - min_u64(pool->reserved, pool->limit);
	uint64_t wanted = min_u64(min_u64(pool->reserved / 8, MAX_GROWTH), room);

	return max_u64(least, align_down(wanted, pool->source.granule));
}

/* Gives a block that is in no heap yet, at the segment's end. */
static int add_segment(struct pool *pool, size_t size, size_t block_size, struct block **out)
{
	struct segment *segment;
	int ret = segment_create(&pool->source, size, &segment);

	if (ret)
		return ret;
	*out = block_create(segment, segment_start(segment) + size - block_size, block_size);
	if (!*out) {
		segment_destroy(&pool->source, segment);
		return no_memory();
	}
	list_add(&segment->link, &pool->segments);
	add_reserved(pool, segment->bytes);

	spin_lock(&pool->lock);
	span_insert(&pool->by_address, &segment->span);
	spin_unlock(&pool->lock);
	return 0;
}

/* Under both locks. Its addresses may be anybody's from here on. */
static void disown(struct pool *pool, struct segment *segment)
{
	struct span *span;

	span_for_each(span, pool->by_address, segment->span.start, segment->span.start + 1) {
		if (span == &segment->span) {
			span_remove(&pool->by_address, span);
			return;
		}
	}
}

/* None of its blocks is in a heap. */
static void remove_segment(struct pool *pool, struct segment *segment)
{
	struct block *block;

	spin_lock(&pool->lock);
	disown(pool, segment);
	spin_unlock(&pool->lock);

	while ((block = list_pop(&segment->blocks, struct block, neighbours)))
		free(block);
	list_del(&segment->link);
	pool->reserved -= segment->bytes;
	segment_destroy(&pool->source, segment);
}

static bool take_if_empty(struct pool *pool, struct segment *segment)
{
	struct block *block;
	bool empty;

	spin_lock(&pool->lock);
	block = list_first(&segment->blocks, struct block, neighbours);
	empty = block->size == segment_size(segment) &&
		(block->heap == &pool->free || block->heap == &pool->holes ||
		 block->heap == &pool->spoiled);
	if (empty)
		heap_take(block);
	spin_unlock(&pool->lock);
	return empty;
}

static void remove_empty_segments(struct pool *pool, uint64_t keep)
{
	for (struct list *at = pool->segments.next; at != &pool->segments;) {
		struct segment *segment = container_of(at, struct segment, link);

		at = at->next;
		if ((pool->reserved > keep || !segment->bytes) && take_if_empty(pool, segment))
			remove_segment(pool, segment);
	}
}

/* Under both locks. Frees @block, which makes room for @size bytes, and takes those if asked. */
static int offer(struct pool *pool, struct block *block, size_t size, struct block **out)
{
	heap_put(&pool->free, block);
	if (!out)
		return 0;
	*out = pool_take_locked(pool, size, &pool->free);
	return *out ? 0 : no_memory();
}

static int grow_by_segment(struct pool *pool, size_t size, struct block **out)
{
	size_t least = align_up(size, pool->source.granule), more;
	struct block *block;
	int ret;

	/* They are too small for this request; kept, they would pile up under growing ones. */
	remove_empty_segments(pool, 0);
	ret = check_limit(pool, least);
	if (ret)
		return ret;
	more = ample(pool, least);
	if (more == least || add_segment(pool, more, more, &block))
		ret = add_segment(pool, least, least, &block);
	if (ret)
		return ret;

	spin_lock(&pool->lock);
	ret = offer(pool, block, size, out);
	spin_unlock(&pool->lock);
	return ret;
}

/* A hole that is being filled, and the free neighbours that make up the rest of a request. */
struct site {
	struct block *before, *hole, *behind;
	size_t least; /* bytes to map at the start of the hole */
};

static size_t size_of(const struct block *block)
{
	return block ? block->size : 0;
}

/* Under both locks. The site that needs the least memory; the smallest hole among equals. */
static struct site choose_site(struct pool *pool, size_t size)
{
	struct site best = {};
	struct block *hole;

	heap_for_each(hole, &pool->holes) {
		struct site site = { block_before(hole, &pool->free), hole };
		size_t lacking = size - min_u64(size_of(site.before), size - 1);

		site.least = min_u64(align_up(lacking, pool->source.granule), hole->size);
		if (lacking > hole->size)
			site.behind = block_behind(hole, &pool->free);
		if (hole->size + size_of(site.behind) >= lacking &&
		    (!best.hole || site.least < best.least))
			best = site;
	}
	return best;
}

/* Takes the site out of the heaps, so that no other thread uses it while the driver works. */
static int claim_site(struct pool *pool, size_t size, struct site *site)
{
	struct block *hole;
	int ret;

	spin_lock(&pool->lock);
	while (*site = choose_site(pool, size), !site->hole) {
		size_t extent = align_up(max_u64(size, pool->source.device->capacity),
					 pool->source.granule);
		size_t least = align_up(size, pool->source.granule);

		spin_unlock(&pool->lock);
		ret = check_limit(pool, least);
		if (ret)
			return ret;
		if (add_segment(pool, extent, extent, &hole))
			ret = add_segment(pool, least, least, &hole);
		if (ret)
			return ret;
		spin_lock(&pool->lock);
		heap_put(&pool->holes, hole);
	}
	heap_take(site->hole);
	if (site->before)
		heap_take(site->before);
	if (site->behind)
		heap_take(site->behind);
	spin_unlock(&pool->lock);
	return 0;
}

static int grow_in_place(struct pool *pool, size_t size, struct block **out)
{
	struct segment *segment;
	struct site site;
	size_t bytes;
	int ret = claim_site(pool, size, &site);

	if (ret)
		return ret;
	segment = site.hole->segment;
	bytes = min_u64(ample(pool, site.least), site.hole->size);
	if (bytes == site.least || segment_map(&pool->source, segment, site.hole->addr, bytes)) {
		bytes = site.least;
		ret = check_limit(pool, bytes);
		if (!ret)
			ret = segment_map(&pool->source, segment, site.hole->addr, bytes);
	}

	spin_lock(&pool->lock);
	if (!ret && !block_split(site.hole, bytes, &pool->holes)) {
		spin_unlock(&pool->lock);
		segment_unmap(&pool->source, segment, site.hole->addr, bytes);
		ret = no_memory();
		spin_lock(&pool->lock);
	}
	if (site.before)
		heap_put(&pool->free, site.before);
	if (site.behind)
		heap_put(&pool->free, site.behind);
	if (ret) {
		heap_put(&pool->holes, site.hole);
	} else {
		add_reserved(pool, bytes);
		ret = offer(pool, site.hole, size, out);
	}
	spin_unlock(&pool->lock);
	return ret;
}

/* The block lies at the segment's end, where an overrun meets the guard. */
static int add_guarded(struct pool *pool, size_t size, struct block **out)
{
	size_t bytes = align_up(size, pool->source.granule);
	struct segment *segment;
	int ret = check_limit(pool, bytes);

	if (!ret)
		ret = add_segment(pool, bytes, size, out);
	if (ret)
		return ret;
	segment = (*out)->segment;
	if (pool->source.kind == SEGMENT_SPARSE) {
		ret = segment_map(&pool->source, segment, segment_start(segment), bytes);
		if (ret) {
			remove_segment(pool, segment);
			return ret;
		}
		add_reserved(pool, bytes);
	}

	spin_lock(&pool->lock);
	pool_hand_out(pool, *out);
	spin_unlock(&pool->lock);
	return 0;
}

static int grow(struct pool *pool, size_t size, struct block **out)
{
	bool enough;

	if (!pool_caches(pool))
		return out ? add_guarded(pool, size, out) : 0;

	spin_lock(&pool->lock);
	if (out)
		*out = pool_take_locked(pool, size, &pool->free);
	enough = out ? *out : heap_fit(&pool->free, size);
	spin_unlock(&pool->lock);
	if (enough)
		return 0;
	return pool->source.kind == SEGMENT_SPARSE ? grow_in_place(pool, size, out) :
						     grow_by_segment(pool, size, out);
}

int pool_grow(struct pool *pool, size_t size, struct block **out)
{
	int ret;

	pthread_mutex_lock(&pool->reserve_lock);
	ret = grow(pool, size, out);
	pthread_mutex_unlock(&pool->reserve_lock);
	return ret;
}

/* Under both locks. Takes @size bytes at @start out of a free block. NULL without memory. */
static struct block *cut_out(struct pool *pool, struct block *block, char *start, size_t size)
{
	struct block *head = NULL;

	heap_take(block);
	if (start != block->addr) {
		head = block;
		block = NULL;
		if (block_split(head, start - head->addr, &pool->free)) {
			block = block_behind(head, &pool->free);
			heap_take(block);
		}
	}
	if (block && !block_split(block, size, &pool->free)) {
		heap_put(&pool->free, block);
		block = NULL;
	}
	if (head)
		heap_put(&pool->free, head);
	return block;
}

/* Free chunks side by side, in use for the caller; or NULL. No more than cover @excess. */
static struct block *take_free_chunks(struct pool *pool, uint64_t excess)
{
	struct block *block, *found = NULL;

	spin_lock(&pool->lock);
	heap_for_each(block, &pool->free) {
		char *start;
		size_t size =
			segment_whole_chunks(block->segment, block->addr, block->size, &start);

		if (!size)
			continue;
		if (size > excess)
			size = segment_chunk_end(block->segment, start + excess - 1) - start;
		found = cut_out(pool, block, start, size);
		break;
	}
	spin_unlock(&pool->lock);
	return found;
}

static void unmap_free_chunks(struct pool *pool, uint64_t keep)
{
	struct block *block;

	while (pool->reserved > keep && (block = take_free_chunks(pool, pool->reserved - keep))) {
		segment_unmap(&pool->source, block->segment, block->addr, block->size);
		pool->reserved -= block->size;

		spin_lock(&pool->lock);
		heap_put(&pool->holes, block);
		spin_unlock(&pool->lock);
	}
}

static void shorten_quarantine(struct pool *pool, size_t count)
{
	for (; pool->quarantined > count; pool->quarantined--)
		remove_segment(pool, list_first(&pool->quarantine, struct segment, link));
}

void pool_trim(struct pool *pool, uint64_t keep)
{
	pthread_mutex_lock(&pool->reserve_lock);
	if (pool_caches(pool)) {
		if (pool->source.kind == SEGMENT_SPARSE)
			unmap_free_chunks(pool, keep);
		remove_empty_segments(pool, keep);
	}
	pthread_mutex_unlock(&pool->reserve_lock);
}

void pool_set_limit(struct pool *pool, uint64_t limit)
{
	if (!limit)
		limit = pool->source.kind == SEGMENT_HOST ? limit_memory() :
							    pool->source.device->capacity;
	pthread_mutex_lock(&pool->reserve_lock);
	pool->limit = limit;
	pthread_mutex_unlock(&pool->reserve_lock);
	pool_trim(pool, limit);
}

void pool_retire(struct pool *pool, struct segment *segment)
{
	size_t bytes;
	bool kept;

	pthread_mutex_lock(&pool->reserve_lock);
	bytes = segment->bytes;
	kept = segment_vacate(&pool->source, segment);
	pool->reserved -= bytes - segment->bytes;
	if (kept) {
		list_del(&segment->link);
		list_add_tail(&segment->link, &pool->quarantine);
		pool->quarantined++;
		shorten_quarantine(pool, MAX_QUARANTINED);
	} else {
		remove_segment(pool, segment);
	}
	pthread_mutex_unlock(&pool->reserve_lock);
}

/* Under both locks. Its free blocks are not handed out again, so it empties and goes. */
static void spoil(struct pool *pool, struct segment *segment)
{
	struct block *block;

	segment->spoiled = true;
	heap_for_each(block, &pool->free) {
		if (block->segment == segment) {
			heap_take(block);
			heap_put(&pool->spoiled, block);
		}
	}
	if (segment->fate == FATE_UNMAPPED) {
		disown(pool, segment);
		unpoison(segment_start(segment), segment_size(segment));
	}
}

int pool_settle(struct pool *pool, struct block *block, uint64_t *handle)
{
	struct segment *segment = block->segment;
	int fate;

	pthread_mutex_lock(&pool->reserve_lock);
	fate = segment_settle(&pool->source, segment);
	if (fate > FATE_ALIVE || (segment->registered && segment->memory != MEMORY_PINNED)) {
		spin_lock(&pool->lock);
		spoil(pool, segment);
		spin_unlock(&pool->lock);
	}
	*handle = segment->handle;
	pthread_mutex_unlock(&pool->reserve_lock);
	return fate;
}

/* The pool is going, so its heaps need not stay whole. */
void pool_release_all(struct pool *pool)
{
	shorten_quarantine(pool, 0);
	while (!list_empty(&pool->segments))
		remove_segment(pool, list_first(&pool->segments, struct segment, link));
}
