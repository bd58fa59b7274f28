// SPDX-License-Identifier: MIT
/* Cuts an arena's storages into extents, by the caller's lists. */
#include <string.h>

#include "sleep/sleep.h"
#include "storage/id.h"
#include "tensor/ops.h"
#include "tensor/tensor.h"

/*
 * Where tensors overlap, the later of these decides. Only one with a name can be in a checkpoint.
 */
enum precedence {
	KEEP_UNNAMED,
	KEEP_NAMED,
	DISCARD,
};

struct listed_tensor {
	struct span span;
	enum precedence precedence;
	const char *name;
	uint32_t dtype;
};

struct extent_search {
	struct gmm_arena *arena;
	enum gmm_contents rest;
	struct listed_tensor *tensors;
	size_t count;
	struct span *tree;
	extent_vec *extents;
};

static int add_tensor(struct extent_search *search, const struct gmm_tensor *tensor,
		      const char *name, bool discard)
{
	struct listed_tensor *listed = &search->tensors[search->count];
	struct gmm *gmm = search->arena->gmm;
	uint64_t extent, start;
	struct storage *s;
	int ret = tensor_extent(tensor, &extent) ?: storage_get(gmm, tensor->id, &s);

	if (ret)
		return ret;
	start = (uintptr_t)s->addr + tensor->offset;
	ret = storage_check_range(s, tensor->offset, extent);
	if (!ret && extent && unwritten_arena_of(s) != search->arena)
		ret = fail(-EINVAL, "%s is not in the arena", name_of(gmm, tensor->id));
	storage_put(s);
	if (ret || !extent)
		return ret;
	*listed = (struct listed_tensor){ { start, start + extent },
					  discard ? DISCARD :
					  name	  ? KEEP_NAMED :
						    KEEP_UNNAMED,
					  name,
					  tensor->dtype };
	span_insert(&search->tree, &listed->span);
	search->count++;
	return 0;
}

static int add_list(struct extent_search *search, const struct gmm_list *list, bool discard)
{
	for (size_t i = 0; list && i < list->count; i++) {
		const char *name =
			list->names && list->names[i] && *list->names[i] ? list->names[i] : NULL;
		int ret = add_tensor(search, &list->tensors[i], name, discard);

		if (ret)
			return name ? fail_in(ret, "tensor \"%s\"", name) : ret;
	}
	return 0;
}

/* Returns the tensor that decides at @at, or NULL; and lowers *@end to where another one does. */
static const struct listed_tensor *decider_at(const struct extent_search *search, uint64_t at,
					      uint64_t *end)
{
	const struct listed_tensor *best = NULL;
	struct span *span;

	span_for_each(span, search->tree, at, *end) {
		const struct listed_tensor *listed = container_of(span, struct listed_tensor, span);

		if (best && listed->precedence <= best->precedence)
			continue;
		if (span->start > at) {
			*end = span->start;
			break;
		}
		best = listed;
	}
	if (best)
		*end = min_u64(*end, best->span.end);
	return best;
}

/* Returns the start of the smallest kept tensor that has the byte at @at; or @at. */
static uint64_t enclosing_start(const struct extent_search *search, uint64_t at)
{
	uint64_t start = 0;
	struct span *span;

	span_for_each(span, search->tree, at, at + 1)
		if (container_of(span, struct listed_tensor, span)->precedence != DISCARD)
			start = max_u64(start, span->start);
	return start ?: at;
}

static int add_storage(const struct extent_search *search, const struct storage *s)
{
	const uint64_t last = (uintptr_t)s->addr + s->size;

	for (uint64_t at = (uintptr_t)s->addr, end = last; at < last; at = end, end = last) {
		const struct listed_tensor *listed = decider_at(search, at, &end);
		struct extent extent = { at, end, s->id, .contents = search->rest,
					 .scratch = s->block->scratch };

		if (listed) {
			extent.contents = listed->precedence == DISCARD ? GMM_DISCARD : GMM_KEEP;
			extent.dtype = listed->dtype;
			extent.scratch = false;
		}
		if (extent.contents == GMM_UNUSED)
			continue;
		extent.reach = enclosing_start(search, at);
		if (vec_reserve(search->extents, search->extents->count + 1) ||
		    (listed && listed->name && !(extent.name = strdup(listed->name))))
			return no_memory();
		search->extents->at[search->extents->count++] = extent;
	}
	return 0;
}

static int add_storages(const struct extent_search *search)
{
	id_vec ids = {};
	int ret = arena_list(search->arena, &ids);

	for (size_t i = 0; i < ids.count && !ret; i++) {
		struct storage *s;

		/* One that is still being allocated has no id, and no contents either. */
		if (storage_get(search->arena->gmm, ids.at[i], &s))
			continue;
		ret = add_storage(search, s);
		storage_put(s);
	}
	free(ids.at);
	return ret;
}

int sleep_find_extents(struct gmm_arena *arena, const struct gmm_sleep_opts *opts,
		       extent_vec *extents)
{
	const struct gmm_list *lists[] = { opts->keep, opts->discard };
	struct extent_search search = { arena, opts->rest, .extents = extents };
	size_t count = 0;
	int ret;

	for (size_t i = 0; i < ARRAY_SIZE(lists); i++) {
		ret = lists[i] ? tensor_list_check(lists[i], false) : 0;
		if (ret)
			return ret;
		count += lists[i] ? lists[i]->count : 0;
	}
	search.tensors = new_array(count, sizeof(*search.tensors));
	if (!search.tensors)
		return no_memory();
	ret = add_list(&search, opts->keep, false) ?: add_list(&search, opts->discard, true);
	if (!ret)
		ret = add_storages(&search);
	free(search.tensors);
	return ret;
}

void sleep_free_extents(extent_vec *extents)
{
	for_each_extent(extent, extents)
		free(extent->name);
	free(extents->at);
	*extents = (extent_vec){};
}

void sleep_prune_extents(extent_vec *extents)
{
	size_t kept = 0;

	for_each_extent(extent, extents) {
		if (extent->contents != GMM_UNUSED &&
		    load_acquire(&id_slot(extent->owner)->live) == extent->owner)
			extents->at[kept++] = *extent;
		else
			free(extent->name);
	}
	extents->count = kept;
}
