// SPDX-License-Identifier: MIT
/* gmm_alloc(): tries the thread cache, the pool, growth and reclaim, in that order. */
#include <inttypes.h>

#include "alloc/alloc.h"
#include "context/hooks.h"
#include "core/opts.h"
#include "pool/arena.h"
#include "pool/reclaim.h"
#include "storage/id.h"
#include "storage/tcache.h"
#include "stream/back_pressure.h"
#include "stream/use.h"

static int fail_with_sizes(struct pool *pool)
{
	struct gmm_pool_info info;

	pool_describe(pool, &info);
	error_append("; the pool has %" PRIu64 " bytes in use, %" PRIu64
		     " reserved and a limit of %" PRIu64 ", and its largest free block is %" PRIu64,
		     info.used, info.reserved, info.limit, info.largest_free);
	return -ENOMEM;
}

static int take_or_grow(struct pool *pool, const struct block_request *request, struct block **out)
{
	*out = pool_take(pool, request, TAKE_ANY);
	return *out ? 0 : pool_grow(pool, request, out);
}

/*
 * Prefers memory that finished work still holds to new memory, and new memory to waiting, until the
 * caller is too far ahead of its streams.
 */
static int find_block(struct gmm *gmm, enum gmm_place place, const struct block_request *request,
		      struct block **out)
{
	struct pool *pool = gmm->pools[place];
	unsigned int step = 0;
	int ret;

	*out = pool_take(pool, request, TAKE_BELOW_PEAK);
	if (*out)
		return 0;
	context_reclaim(gmm, place, RECLAIM_IDLE);
	do
		*out = pool_take(pool, request, TAKE_BEFORE_GROWING);
	while (!*out && back_pressure_on_growth(gmm, place, request->size));
	ret = *out ? 0 : pool_grow(pool, request, out);
	while (ret == -ENOMEM && reclaim_step(gmm, place, request->size, &step))
		ret = take_or_grow(pool, request, out);
	return ret == -ENOMEM ? fail_with_sizes(pool) : ret;
}

/*
 * Starts with *@block unless that is NULL, and skips blocks whose pages the application has
 * changed. *@handle is the gmm.ko handle that validates the result.
 */
static int find_valid_block(struct gmm *gmm, enum gmm_place place, size_t size, struct heap *own,
			    bool staging, struct block **block, uint64_t *handle)
{
	const size_t rounded = pool_rounded(size);
	const struct block_request request = { rounded, staging ? ZONE_STAGING : zone_for(rounded),
					       own };

	for (;; *block = NULL) {
		int ret = *block ? 0 : find_block(gmm, place, &request, block);

		if (ret)
			return ret;
		*handle = load_acquire(&(*block)->segment->handle);
		if (unlikely(!track_valid(&gmm->tracker, *handle)))
			ret = pool_revalidate(gmm->pools[place], *block, handle);
		if (ret == STALE_NONE) {
			block_unpoison(*block, size);
			return 0;
		}
		pool_free(gmm->pools[place], *block);
		if (ret < 0)
			return ret;
	}
}

int alloc_block(struct gmm *gmm, enum gmm_place place, size_t size, struct block **out)
{
	struct block *block = NULL;
	uint64_t handle;
	int ret = find_valid_block(gmm, place, size, NULL, place == GMM_HOST, &block, &handle);

	if (!ret)
		*out = block;
	return ret;
}

static int take_from_pool(struct gmm *gmm, size_t size, const struct gmm_alloc_opts *opts,
			  struct storage **s, struct block **block, uint64_t *handle)
{
	/* The CPU can touch host storage at any time, so it is never ordered by a stream. */
	struct heap *own = opts->stream && opts->place == GMM_DEVICE ? &opts->stream->heap : NULL;
	const bool staging = opts->flags & ALLOC_STAGING;
	int ret;

	*block = NULL;
	*s = unlikely(staging) ? NULL : tcache_take(gmm, opts->place, pool_rounded(size), block);
	ret = *s ? 0 : id_alloc_slot(s);
	if (ret) {
		if (*block)
			pool_free(gmm->pools[opts->place], *block);
		return ret;
	}
	ret = find_valid_block(gmm, opts->place, size, own, staging, block, handle);
	if (ret)
		id_free_slot(*s);
	return ret;
}

/* Collects what finished work holds, and waits if the caller is too far ahead of its streams. */
static void prepare_to_grow(struct gmm *gmm, enum gmm_place place, uint64_t size)
{
	context_reclaim(gmm, place, RECLAIM_IDLE);
	while (back_pressure_on_growth(gmm, place, size))
		;
}

void alloc_expect(struct gmm *gmm, enum gmm_place place, const uint64_t bytes[POOL_ZONES])
{
	prepare_to_grow(gmm, place, bytes[ZONE_SMALL] + bytes[ZONE_LARGE]);
	pool_expect(gmm->pools[place], bytes);
}

static int try_arena(struct gmm_arena *arena, uint64_t addr, size_t size, struct block **out)
{
	prepare_to_grow(arena->gmm, GMM_DEVICE, size);
	return arena_take(arena, addr, size, out);
}

static int take_from_arena(uint64_t addr, size_t size, const struct gmm_alloc_opts *opts,
			   struct storage **s, struct block **block)
{
	int ret = id_alloc_slot(s);

	if (ret)
		return ret;
	ret = with_reclaim(opts->arena->gmm, GMM_DEVICE, size,
			   try_arena(opts->arena, addr, size, block));
	if (ret)
		id_free_slot(*s);
	else
		(*block)->scratch = opts->flags & GMM_ALLOC_SCRATCH;
	return ret;
}

/* *@out is a slot that is filled in, but not yet published. */
static int init_storage(struct gmm *gmm, uint64_t addr, size_t size,
			const struct gmm_alloc_opts *opts, struct storage **out)
{
	struct block *block;
	uint64_t handle = 0;
	struct storage *s;
	int ret;

	if (size > POOL_MAX_SIZE)
		return fail(-ENOMEM, "no address space is that large");
	if (unlikely(opts->arena))
		ret = take_from_arena(addr, size, opts, &s, &block);
	else
		ret = take_from_pool(gmm, size, opts, &s, &block, &handle);
	if (ret)
		return ret;

	s->addr = block->addr;
	s->size = size;
	s->place = opts->place;
	s->adopt_flags = 0;
	s->backing = &storage_owned_ops;
	s->block = block;
	s->region = NULL;
	s->parent = NULL;
	store_relaxed(&s->version, 0);
	store_release(&s->handle, handle);
	*out = s;
	return 0;
}

int alloc_storage_at(struct gmm *gmm, uint64_t addr, size_t size, const struct gmm_alloc_opts *opts,
		     gmm_id *out)
{
	struct use *use = NULL;
	struct storage_labels labels;
	struct storage *s;
	gmm_id id;
	int ret;

	ret = storage_labels_init(&labels, opts->label, opts->origin);
	if (ret)
		return ret;
	if (opts->stream)
		ret = use_create(opts->stream, &use);
	if (!ret)
		ret = init_storage(gmm, addr, size, opts, &s);
	if (ret) {
		free(use);
		storage_labels_release(&labels);
		return fail_in(ret, "cannot allocate %zu bytes of %s memory%s%s", size,
			       opts->place == GMM_HOST ? "host" : "device",
			       opts->label ? " for " : "", opts->label ? opts->label : "");
	}

	id = storage_publish(gmm, s, &labels);
	if (use)
		use_attach(s, use);
	store_release(&s->block->owner, id);
	storage_labels_release(&labels);
	call_trace_hook(storage_created, id);
	*out = id;
	return 0;
}

int gmm_alloc(struct gmm *gmm, size_t size, const struct gmm_alloc_opts *theirs, gmm_id *out)
{
	struct gmm_alloc_opts opts = {};
	int ret = context_check(gmm) ?: opts_read(&opts, theirs);

	if (!ret)
		ret = check_flags(opts.flags, opts.arena ? GMM_ALLOC_SCRATCH : 0);
	if (!ret)
		ret = check_place(opts.place);
	if (!ret && unlikely(opts.arena))
		ret = arena_check(opts.arena, gmm, opts.place);
	if (ret)
		return ret;
	if (!out)
		return fail_null();
	if (opts.stream && opts.stream->gmm != gmm)
		return fail(-EINVAL, "the stream belongs to another context");
	return alloc_storage(gmm, size, &opts, out);
}
