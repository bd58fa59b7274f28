// SPDX-License-Identifier: MIT
/* How a pool gets memory. The static functions are called with reserve_lock held. */
#include "pool/arena.h"
#include "pool/internal.h"

/*
 * A pool grows by an eighth at a time, up to these, or by the request if that is more.
 * Most of the last step is never used, and a larger one saves a GPU no driver call.
 */
static const size_t max_growth[POOL_ZONES] = { [ZONE_SMALL] = 16 * MIB, [ZONE_LARGE] = 64 * MIB };

/* A request for a block of @size bytes from @zone. */
struct grow_request {
	struct pool *pool;
	struct zone *zone;
	size_t size;
	struct block **out;
};

static int check_limit(const struct pool *pool, size_t more)
{
	if (pool->reserved + more > pool->limit)
		return fail(-ENOMEM, "the pool would exceed its limit");
	return 0;
}

static void add_reserved(struct pool *pool, size_t bytes)
{
	pool_add_reserved(pool, bytes);
	pool->peak_reserved = max_u64(pool->peak_reserved, pool->reserved);
}

/* Returns the most to grow by, unless the request needs more. */
static size_t growth_step(const struct grow_request *r)
{
	const struct pool *pool = r->pool;
	uint64_t room = pool->limit - min_u64(pool->reserved, pool->limit);
	uint64_t wanted = min_u64(pool->reserved / 8, max_growth[r->zone - pool->zones]);

	return align_down(min_u64(wanted, room), pool->source.granule);
}

void pool_add_segment(struct pool *pool, struct segment *segment)
{
	list_add(&segment->link, &pool->segments);
	add_reserved(pool, segment->bytes);

	spin_lock(&pool->lock);
	span_insert(&pool->by_address, &segment->span);
	spin_unlock(&pool->lock);
}

int pool_commit(struct pool *pool, struct segment *segment, char *addr, size_t size)
{
	const struct segment_source *source =
		segment->arena ? &segment->arena->source : &pool->source;
	int ret = check_limit(pool, size) ?: source->ops->commit(source, segment, addr, size);

	if (!ret)
		add_reserved(pool, size);
	return ret;
}

/* Creates a segment. *@out is a block at its end that is in no heap yet. */
static int add_segment(const struct grow_request *r, size_t size, size_t block_size,
		       struct block **out)
{
	struct pool *pool = r->pool;
	struct segment_source source = pool->source;
	struct segment *segment;
	int ret;

	source.dontfork |= r->zone == &pool->zones[ZONE_STAGING];
	ret = segment_create(&source, NULL, size, &segment);
	if (ret)
		return ret;
	*out = heap_create_block(segment, segment_start(segment) + size - block_size, block_size);
	if (!*out) {
		segment_destroy(&pool->source, segment);
		return no_memory();
	}
	segment->zone = r->zone;
	pool_add_segment(pool, segment);
	return 0;
}

/* Tries to satisfy the request from @zone. Caller holds pool.lock. */
static bool take_from(const struct grow_request *r, struct zone *zone)
{
	*r->out = pool_take_locked(r->pool, r->size, &zone->free);
	return *r->out;
}

/* Caller holds pool.lock, so that no other thread gets the new memory first. */
static int insert_and_take(const struct grow_request *r, struct block *block)
{
	heap_insert(&r->zone->free, block);
	return take_from(r, r->zone) ? 0 : no_memory();
}

static int grow_by_segment(const struct grow_request *r)
{
	struct pool *pool = r->pool;
	size_t least = align_up(r->size, pool->source.granule), more;
	struct block *block;
	int ret;

	/* Empty segments are too small for this request, and would pile up as requests grow. */
	pool_remove_empty_segments(pool, r->zone, 0);
	ret = check_limit(pool, least);
	if (ret)
		return ret;

	/* More requests of this size are likely, and they would leave any remainder unused. */
	more = align_up(growth_step(r) / r->size * r->size, pool->source.granule);
	if (more <= least || add_segment(r, more, more, &block))
		ret = add_segment(r, least, least, &block);
	if (ret)
		return ret;

	return with_lock(&pool->lock, insert_and_take(r, block));
}

/* A hole to commit, and the free neighbours that make up the rest of the request. */
struct grow_site {
	struct block *before, *hole, *after;
	size_t least; /* bytes to map at the start of the hole */
};

static size_t size_of(const struct block *block)
{
	return block ? block->size : 0;
}

/* Returns the site that needs least memory, then the smallest hole. Caller holds pool.lock. */
static struct grow_site choose_site(const struct grow_request *r)
{
	struct grow_site best = {};
	struct block *hole;

	heap_for_each(hole, &r->zone->holes) {
		struct grow_site site = { heap_prev_neighbour(hole, &r->zone->free), hole };
		size_t missing = r->size - min_u64(size_of(site.before), r->size - 1);

		site.least = min_u64(align_up(missing, r->pool->source.granule), hole->size);
		if (missing > hole->size)
			site.after = heap_next_neighbour(hole, &r->zone->free);
		if (hole->size + size_of(site.after) >= missing &&
		    (!best.hole || site.least < best.least))
			best = site;
	}
	return best;
}

/* Reserves addresses for all of the device's memory, so one reservation is nearly always enough. */
static int add_reservation(const struct grow_request *r, struct block **hole)
{
	const struct segment_source *source = &r->pool->source;
	size_t least = align_up(r->size, source->granule);
	size_t more = align_up(source->device->capacity, source->granule);
	int ret = check_limit(r->pool, least);

	if (!ret && (more <= least || add_segment(r, more, more, hole)))
		ret = add_segment(r, least, least, hole);
	return ret;
}

/* Takes the site out of the heaps, so that no other thread uses it while the driver works. */
static int claim_site(const struct grow_request *r, struct grow_site *site)
{
	struct pool *pool = r->pool;

	spin_lock(&pool->lock);
	for (*site = choose_site(r); !site->hole; *site = choose_site(r)) {
		struct block *hole;
		int ret;

		spin_unlock(&pool->lock);
		ret = add_reservation(r, &hole);
		if (ret)
			return ret;
		spin_lock(&pool->lock);
		heap_insert(&r->zone->holes, hole);
	}
	heap_remove(site->hole);
	if (site->before)
		heap_remove(site->before);
	if (site->after)
		heap_remove(site->after);
	spin_unlock(&pool->lock);
	return 0;
}

/* Commits @bytes at the start of a hole, and splits off the rest. */
static int commit_hole(const struct grow_request *r, struct block *hole, size_t bytes)
{
	struct pool *pool = r->pool;
	int ret = check_limit(pool, bytes);

	if (!ret)
		ret = pool->source.ops->commit(&pool->source, hole->segment, hole->addr, bytes);
	if (ret)
		return ret;

	if (!with_lock(&pool->lock, heap_split_block(hole, bytes, &r->zone->holes))) {
		pool->source.ops->decommit(&pool->source, hole->segment, hole->addr, bytes);
		return no_memory();
	}
	add_reserved(pool, bytes);
	return 0;
}

static int grow_in_place(const struct grow_request *r)
{
	struct grow_site site;
	size_t more;
	int ret = claim_site(r, &site);

	if (ret)
		return ret;
	more = min_u64(growth_step(r), site.hole->size);
	if (more <= site.least || commit_hole(r, site.hole, more))
		ret = commit_hole(r, site.hole, site.least);

	spin_lock(&r->pool->lock);
	if (site.before)
		heap_insert(&r->zone->free, site.before);
	if (site.after)
		heap_insert(&r->zone->free, site.after);
	if (ret)
		heap_insert(&r->zone->holes, site.hole);
	else
		ret = insert_and_take(r, site.hole);
	spin_unlock(&r->pool->lock);
	return ret;
}

/* The block is at the segment's end, so that an overrun hits the guard. */
static int add_guarded(const struct grow_request *r)
{
	struct pool *pool = r->pool;
	size_t bytes = align_up(r->size, pool->source.granule);
	int ret = check_limit(pool, bytes) ?: add_segment(r, bytes, r->size, r->out);
	struct segment *segment;

	if (ret)
		return ret;
	segment = (*r->out)->segment;
	if (segments_are_sparse(&pool->source)) {
		ret = pool_commit(pool, segment, segment_start(segment), bytes);
		if (ret) {
			pool_remove_segment(pool, segment);
			return ret;
		}
	}

	spin_lock(&pool->lock);
	pool_mark_used(pool, *r->out);
	spin_unlock(&pool->lock);
	return 0;
}

static bool try_zone(const struct grow_request *r, struct zone *zone)
{
	return with_lock(&r->pool->lock, take_from(r, zone));
}

static int grow(const struct grow_request *r)
{
	if (try_zone(r, r->zone))
		return 0;
	return segments_are_sparse(&r->pool->source) ? grow_in_place(r) : grow_by_segment(r);
}

int pool_grow(struct pool *pool, const struct block_request *request, struct block **out)
{
	const struct grow_request r = { pool, &pool->zones[request->zone], request->size, out };
	int ret;

	pthread_mutex_lock(&pool->reserve_lock);
	ret = pool_caches(pool) ? grow(&r) : add_guarded(&r);
	if (ret == -ENOMEM &&
	    (try_zone(&r, &pool->zones[ZONE_SMALL]) || try_zone(&r, &pool->zones[ZONE_LARGE])))
		ret = 0;
	pthread_mutex_unlock(&pool->reserve_lock);
	return ret;
}

void pool_expect(struct pool *pool, const uint64_t bytes[POOL_ZONES])
{
	for (size_t i = 0; i < POOL_ZONES && pool_caches(pool); i++) {
		struct block *block = NULL;

		pthread_mutex_lock(&pool->reserve_lock);
		if (bytes[i] && bytes[i] <= POOL_MAX_SIZE)
			grow(&(struct grow_request){ pool, &pool->zones[i], bytes[i], &block });
		if (block)
			pool_restore_huge_pages(pool, block);
		pthread_mutex_unlock(&pool->reserve_lock);
		if (block)
			pool_free(pool, block);
	}
}
