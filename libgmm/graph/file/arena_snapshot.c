// SPDX-License-Identifier: MIT
/*
 * Decides what a file saves of an arena. Memory that no binding covers may be a table of pointers
 * or a counter, so it is saved. Scratch and the slots of weights, inputs and outputs are not,
 * unless there may be other data between their elements.
 */
#include "graph/file/encode.h"

/* Where slots overlap, the later of these wins. */
enum treatment {
	TREAT_ZERO,
	TREAT_LEAVE, /* a weight, which the loader supplies */
	TREAT_KEEP,
	TREATMENTS,
};

struct slot_span {
	struct span span;
	enum treatment treatment;
	const struct binding *binding;
	size_t graph;
};

struct arena_snapshot {
	const struct gmm_graphs *graphs;
	struct gmm_arena *arena;
	struct slot_span *slots;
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

static int index_slots(struct arena_snapshot *s)
{
	struct slot_span *slot;
	size_t count = 0;

	for (size_t g = 0; g < s->graphs->count; g++)
		count += s->graphs->graphs[g]->nr_named;
	slot = s->slots = new_array(count, sizeof(*slot));
	if (!slot)
		return no_memory();

	for (size_t g = 0; g < s->graphs->count; g++) {
		const struct gmm_graph *graph = s->graphs->graphs[g];

		for (size_t i = 0; i < graph->nr_named; i++) {
			const struct binding *binding = &graph->bindings[i];
			uint64_t start = slot_address(graph, i);

			if (!binding->extent || !arena_has(s->arena, start))
				continue;
			*slot = (struct slot_span){ { start, start + binding->extent },
						    slot_has_gaps(graph, i) ? TREAT_KEEP :
									      treatment_of(binding),
						    binding,
						    g };
			span_insert(&s->tree, &slot++->span);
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

/* A graph with no binding for a weight could be launched before that has been loaded. */
static int check_unbound_pointer(const struct arena_snapshot *s, size_t g,
				 const struct unbound_pointer *pointer)
{
	const struct gmm_graph *graph = s->graphs->graphs[g];
	struct span *span;

	span_for_each(span, s->tree, pointer->addr, pointer->addr + 1) {
		const struct slot_span *slot = container_of(span, struct slot_span, span);

		if (!is_external(slot->binding) || (treatment_of(slot->binding) == TREAT_ZERO &&
						    is_scratch(graph->gmm, pointer->addr)))
			continue;
		return fail(-EINVAL,
			    "graph \"%s\": %s points at the %s \"%s\" of graph \"%s\", which the "
			    "file does not hold; make that a binding of both",
			    s->graphs->names[g], node_name(&graph->import->foreign, pointer->node),
			    gmm_role_name(slot->binding->role), slot->binding->name,
			    s->graphs->names[slot->graph]);
	}
	return 0;
}

/* Returns the treatment at @at, and lowers *@end to where that may change. */
static enum treatment treatment_at(const struct arena_snapshot *s, uint64_t at, uint64_t *end,
				   enum treatment fallback)
{
	int found = -1;
	struct span *span;

	span_for_each(span, s->tree, at, *end) {
		int treatment = container_of(span, struct slot_span, span)->treatment;

		*end = min_u64(*end, span->start > at ? span->start : span->end);
		if (span->start <= at && treatment > found)
			found = treatment;
	}
	return found < 0 ? fallback : (enum treatment)found;
}

static int add_range(struct arena_snapshot *s, const struct storage *storage,
		     enum treatment treatment, uint64_t start, uint64_t end)
{
	size_t index = json_array_size(s->ranges[treatment]);
	const struct blob blob = { .id = storage->id,
				   .offset = start - (uintptr_t)storage->addr,
				   .size = end - start };

	if (treatment == TREAT_LEAVE || start == end)
		return 0;
	s->ranges[treatment] =
		with_item(s->ranges[treatment], json_dims(2, (int64_t[]){ start, end - start }));
	return treatment == TREAT_KEEP ?
		       encode_add_blob(s->blobs, blob, blob_name(MEMORY_NAME, index)) :
		       0;
}

static int add_storage(struct arena_snapshot *s, const struct storage *storage)
{
	const enum treatment fallback = storage->block->scratch ? TREAT_ZERO : TREAT_KEEP;
	const uint64_t last = (uintptr_t)storage->addr + storage->size;
	uint64_t start = (uintptr_t)storage->addr, at, end;
	json_t *json = json_pack("{s:I, s:I, s:b}", "address", (json_int_t)start, "bytes",
				 (json_int_t)storage->size, "scratch", storage->block->scratch);
	const char *label = storage->labels.label;
	enum treatment run = fallback;
	int ret = 0;

	if (label && json_check_utf8("label", label) != -EINVAL)
		json = with_key(json, "label", json_string(label));
	s->storages = with_item(s->storages, json);
	for (at = start; at < last && !ret; at = end) {
		enum treatment treatment;

		end = last;
		treatment = treatment_at(s, at, &end, fallback);
		if (treatment == run)
			continue;
		ret = add_range(s, storage, run, start, at);
		start = at;
		run = treatment;
	}
	return ret ? ret : add_range(s, storage, run, start, last);
}

static int add_storages(struct arena_snapshot *s)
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

int graph_snapshot_arena(const struct gmm_graphs *graphs, struct gmm_arena *arena, blob_vec *blobs,
			 json_t **out)
{
	struct arena_snapshot s = { graphs, arena, .blobs = blobs };
	const struct span *span;
	int ret;

	*out = json_null();
	if (!arena)
		return 0;
	s.storages = json_array();
	s.ranges[TREAT_KEEP] = json_array();
	s.ranges[TREAT_ZERO] = json_array();
	ret = index_slots(&s);
	for (size_t g = 0; g < graphs->count; g++) {
		const struct import *import = graphs->graphs[g]->import;

		for (size_t i = 0; i < import->unbound_pointers.count && !ret; i++)
			ret = check_unbound_pointer(&s, g, &import->unbound_pointers.at[i]);
	}
	if (!ret)
		ret = add_storages(&s);
	free(s.slots);

	span = &arena->segment->span;
	*out = json_pack("{s:I, s:I}", "base", (json_int_t)span->start, "capacity",
			 (json_int_t)(span->end - span->start));
	*out = with_key(*out, "storages", s.storages);
	*out = with_key(*out, "contents", s.ranges[TREAT_KEEP]);
	*out = with_key(*out, "zeroes", s.ranges[TREAT_ZERO]);
	return ret || *out ? ret : no_memory();
}
