// SPDX-License-Identifier: MIT
/*
 * Decides what a file keeps of an arena. Memory that nobody has spoken for may be a
 * table of pointers or a counter, so it is kept; scratch and the slots of weights,
 * inputs and outputs are not, unless other data may lie between their elements.
 */
#include "graph/file/import_format.h"

/* Where claims overlap, the later of these wins. */
enum treatment {
	TREAT_ZERO,
	TREAT_LEAVE, /* a weight, which the loader supplies */
	TREAT_KEEP,
	TREATMENTS,
};

struct claim {
	struct span span;
	enum treatment treatment;
	const struct binding *binding;
	size_t graph;
};

struct snapshot {
	const struct gmm_graphs *graphs;
	struct gmm_arena *arena;
	struct claim *claims;
	struct span *tree;
	blob_vec *blobs;
	json_t *storages, *ranges[TREATMENTS];
};

static enum treatment treatment_of(const struct binding *binding)
{
	if (binding->role == GMM_ROLE_STATE)
		return TREAT_KEEP;
	return binding->role == GMM_ROLE_WEIGHT ? TREAT_LEAVE : TREAT_ZERO;
}

static int stake_claims(struct snapshot *s)
{
	struct claim *claim;
	size_t count = 0;

	for (size_t g = 0; g < s->graphs->count; g++)
		count += s->graphs->graphs[g]->nr_visible;
	claim = s->claims = new_array(count, sizeof(*claim));
	if (!claim)
		return no_memory();

	for (size_t g = 0; g < s->graphs->count; g++) {
		const struct gmm_graph *graph = s->graphs->graphs[g];

		for (size_t i = 0; i < graph->nr_visible; i++) {
			const struct binding *binding = &graph->bindings[i];
			uint64_t start = slot_address(graph, i);

			if (!binding->extent || !arena_has(s->arena, start))
				continue;
			*claim = (struct claim){ { start, start + binding->extent },
						 has_gaps(graph, i) ? TREAT_KEEP :
								      treatment_of(binding),
						 binding,
						 g };
			span_insert(&s->tree, &claim++->span);
		}
	}
	return 0;
}

static bool is_scratch(struct gmm *gmm, uint64_t addr)
{
	struct storage *storage;
	uint64_t offset;
	bool scratch;
	gmm_id id;

	if (gmm_lookup(gmm, (void *)(uintptr_t)addr, &id, &offset) ||
	    storage_get(gmm, id, &storage))
		return false;
	scratch = storage->block->scratch;
	storage_put(storage);
	return scratch;
}

/* A graph that does not name a weight could be launched before anybody has loaded it. */
static int check_stray(const struct snapshot *s, size_t g, const struct stray *stray)
{
	const struct gmm_graph *graph = s->graphs->graphs[g];
	struct span *span;

	span_for_each(span, s->tree, stray->addr, stray->addr + 1) {
		const struct claim *claim = container_of(span, struct claim, span);

		if (!is_external(claim->binding) || (treatment_of(claim->binding) == TREAT_ZERO &&
						     is_scratch(graph->gmm, stray->addr)))
			continue;
		return fail(-EINVAL,
			    "graph \"%s\": %s points at the %s \"%s\" of graph \"%s\", which the "
			    "file does not hold; make that a binding of both",
			    s->graphs->names[g], node_name(&graph->import->foreign, stray->node),
			    gmm_role_name(claim->binding->role), claim->binding->name,
			    s->graphs->names[claim->graph]);
	}
	return 0;
}

/* Shortens *@end to where it may change. */
static enum treatment treatment_at(const struct snapshot *s, uint64_t at, uint64_t *end,
				   enum treatment unclaimed)
{
	int found = -1;
	struct span *span;

	span_for_each(span, s->tree, at, *end) {
		int treatment = container_of(span, struct claim, span)->treatment;

		*end = min_u64(*end, span->start > at ? span->start : span->end);
		if (span->start <= at && treatment > found)
			found = treatment;
	}
	return found < 0 ? unclaimed : (enum treatment)found;
}

static int add_range(struct snapshot *s, const struct storage *storage, enum treatment treatment,
		     uint64_t start, uint64_t end)
{
	size_t index = json_array_size(s->ranges[treatment]);
	const struct blob blob = { .id = storage->id,
				   .offset = start - (uintptr_t)storage->addr,
				   .size = end - start };

	if (treatment == TREAT_LEAVE || start == end)
		return 0;
	s->ranges[treatment] =
		with_item(s->ranges[treatment], json_dims(2, (int64_t[]){ start, end - start }));
	return treatment == TREAT_KEEP ? blobs_add(s->blobs, blob, blob_name(MEMORY_NAME, index)) :
					 0;
}

static int add_storage(struct snapshot *s, const struct storage *storage)
{
	const enum treatment unclaimed = storage->block->scratch ? TREAT_ZERO : TREAT_KEEP;
	const uint64_t last = (uintptr_t)storage->addr + storage->size;
	uint64_t start = (uintptr_t)storage->addr, at, end;
	json_t *json = json_pack("{s:I, s:I, s:b}", "address", (json_int_t)start, "bytes",
				 (json_int_t)storage->size, "scratch", storage->block->scratch);
	const char *label = storage->labels.label;
	enum treatment run = unclaimed;
	int ret = 0;

	if (label && json_check_utf8("label", label) != -EINVAL)
		json = with_key(json, "label", json_string(label));
	s->storages = with_item(s->storages, json);
	for (at = start; at < last && !ret; at = end) {
		enum treatment treatment;

		end = last;
		treatment = treatment_at(s, at, &end, unclaimed);
		if (treatment == run)
			continue;
		ret = add_range(s, storage, run, start, at);
		start = at;
		run = treatment;
	}
	return ret ? ret : add_range(s, storage, run, start, last);
}

static int add_storages(struct snapshot *s)
{
	id_vec ids = {};
	int ret = arena_list(s->arena, &ids);

	for (size_t i = 0; i < ids.count && !ret; i++) {
		struct storage *storage;

		if (storage_get(s->arena->gmm, ids.at[i], &storage))
			continue;
		ret = add_storage(s, storage);
		storage_put(storage);
	}
	free(ids.at);
	return ret;
}

int snapshot_make(const struct gmm_graphs *graphs, struct gmm_arena *arena, blob_vec *blobs,
		  json_t **out)
{
	struct snapshot s = { graphs, arena, .blobs = blobs };
	const struct span *span;
	int ret;

	*out = json_null();
	if (!arena)
		return 0;
	s.storages = json_array();
	s.ranges[TREAT_KEEP] = json_array();
	s.ranges[TREAT_ZERO] = json_array();
	ret = stake_claims(&s);
	for (size_t g = 0; g < graphs->count; g++) {
		const struct import *import = graphs->graphs[g]->import;

		for (size_t i = 0; i < import->strays.count && !ret; i++)
			ret = check_stray(&s, g, &import->strays.at[i]);
	}
	if (!ret)
		ret = add_storages(&s);
	free(s.claims);

	span = &arena->segment->span;
	*out = json_pack("{s:I, s:I}", "base", (json_int_t)span->start, "capacity",
			 (json_int_t)(span->end - span->start));
	*out = with_key(*out, "storages", s.storages);
	*out = with_key(*out, "contents", s.ranges[TREAT_KEEP]);
	*out = with_key(*out, "zeroes", s.ranges[TREAT_ZERO]);
	return ret || *out ? ret : no_memory();
}
