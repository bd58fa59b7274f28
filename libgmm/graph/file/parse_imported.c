// SPDX-License-Identifier: MIT
/* Parses the manifest of imported graphs, with their arena, and each graph's slots. */
#include "graph/file/parse_fields.h"

static int parse_param(struct foreign_function *function, json_t *json)
{
	json_int_t offset, size;
	int ret = unpack(json, "{s:I, s:I}", "offset", &offset, "size", &size);

	if (!ret && (offset < 0 || size < 0))
		ret = fail(-EBADMSG, "its offset or its size is negative");
	return ret ? ret : vec_push(&function->params, (struct foreign_param){ offset, size });
}

static int parse_kernel(struct graph_file *file, json_t *json)
{
	struct parsed_kernel *kernel;
	int ret = graph_parse_new_kernel(file, json, &kernel);

	if (!ret && !kernel->image)
		ret = fail(-EBADMSG, "it has no image");
	if (!ret)
		ret = parse_each(&kernel->function, json, "params", "param", parse_param);
	return ret ? ret : graph_parse_attributes(json, &kernel->function.attributes);
}

static int parse_storage(struct graph_file *file, json_t *json)
{
	struct parsed_arena *arena = &file->arena;
	struct parsed_storage *storage = &file->arena.storages[arena->nr_storages++];
	json_int_t address, bytes;
	uint64_t offset;
	int scratch;
	int ret = unpack(json, "{s:I, s:I, s:b, s?s}", "address", &address, "bytes", &bytes,
			 "scratch", &scratch, "label", &storage->label);

	if (ret)
		return ret;
	offset = address - arena->base;
	if (offset >= arena->capacity || (uint64_t)bytes > arena->capacity - offset)
		return fail(-EBADMSG, "it is outside the arena");
	storage->span = (struct span){ address, address + bytes };
	storage->scratch = scratch;
	arena->bytes += bytes;
	if (!bytes)
		return 0;
	if (span_find(file->arena.storage_tree, NULL, address, address + bytes))
		return fail(-EBADMSG, "it overlaps another");
	span_insert(&file->arena.storage_tree, &storage->span);
	return 0;
}

static int parse_range(struct graph_file *file, json_t *json, struct arena_range *range,
		       uint64_t *total)
{
	const struct parsed_arena *arena = &file->arena;
	json_int_t address, size;
	int ret = unpack(json, "[II!]", &address, &size);

	if (!ret)
		ret = graph_parse_check_range(file, address, size);
	if (ret)
		return ret;
	if ((uint64_t)size > arena->bytes - arena->saved_bytes - arena->zeroed_bytes)
		return fail(-EBADMSG, "the ranges have more bytes than the storages");
	*range = (struct arena_range){ address, size };
	*total += size;
	return 0;
}

static int parse_contents(struct graph_file *file, json_t *json)
{
	const char *name = blob_name(MEMORY_NAME, file->arena.contents.count);
	const struct entry *entry;
	struct arena_range range;
	int ret = parse_range(file, json, &range, &file->arena.saved_bytes);

	if (!ret)
		ret = graph_file_find_blob(file, name, &entry);
	if (!ret && entry->size != range.size)
		ret = fail(-EBADMSG, "its \"%s\" has another size", name);
	return ret ? ret : vec_push(&file->arena.contents, range);
}

static int parse_zeroes(struct graph_file *file, json_t *json)
{
	struct arena_range range;
	int ret = parse_range(file, json, &range, &file->arena.zeroed_bytes);

	return ret ? ret : vec_push(&file->arena.zeroes, range);
}

static int parse_arena(struct graph_file *file, json_t *json)
{
	json_int_t base, capacity;
	json_t *storages;
	int ret = unpack(json, "{s:I, s:I, s:o}", "base", &base, "capacity", &capacity, "storages",
			 &storages);

	if (ret)
		return ret;
	if (base <= 0 || capacity <= 0 || capacity > INT64_MAX - base)
		return fail(-EBADMSG, "its base and capacity are not a range of addresses");
	file->arena = (struct parsed_arena){ base, capacity };
	file->arena.storages = new_array(json_array_size(storages), sizeof(*file->arena.storages));
	if (!file->arena.storages)
		return no_memory();
	ret = parse_each(file, json, "storages", "storage", parse_storage);
	if (!ret)
		ret = parse_each(file, json, "contents", "saved range", parse_contents);
	return ret ? ret : parse_each(file, json, "zeroes", "zeroed range", parse_zeroes);
}

int graph_parse_imported_manifest(struct graph_file *file)
{
	json_t *arena;
	int ret = unpack(file->manifest, "{s:i, s:i, s:b, s:o}", "processors", &file->processors,
			 "driver", &file->driver, "test", &file->has_test, "arena", &arena);

	if (ret)
		return ret;
	ret = json_is_null(arena) ? 0 : parse_arena(file, arena);
	if (ret)
		return fail_in(ret, "its arena");
	return parse_each(file, file->manifest, "kernels", "kernel", parse_kernel);
}

struct slot_parser {
	const struct graph_parser *p;
	size_t count;
	uint64_t next_placeholder;
};

/* A slot without an address is typed or empty, so a load can allocate it anywhere. */
static int parse_slot(struct slot_parser *s, json_t *json)
{
	struct parsed_graph *parsed = s->p->parsed;
	const struct binding *binding = &parsed->graph->bindings[s->count];
	struct span *slot = &parsed->slots[s->count++];
	json_int_t address = 0;
	int ret = graph_check_binding(binding->name, binding->role);

	if (!ret)
		ret = unpack(json, "{s?I}", "address", &address);
	if (ret)
		return ret;
	if (!json_object_get(json, "address")) {
		if (binding->extent && binding->place == GMM_DEVICE)
			return fail(-EBADMSG, "it has no address");
		slot->start = s->next_placeholder;
		if (__builtin_add_overflow(slot->start, binding->extent, &s->next_placeholder))
			return fail(-EBADMSG, "it is too large");
	} else if (binding->place == GMM_HOST) {
		return fail(-EBADMSG, "it is in host memory, and has an address in the arena");
	} else {
		slot->start = address;
		ret = graph_parse_check_range(s->p->file, address, binding->extent);
	}
	slot->end = slot->start + binding->extent;
	if (ret || !binding->extent)
		return ret;
	if (span_find(parsed->slot_tree, NULL, slot->start, slot->end))
		return fail(-EBADMSG, "it overlaps another");
	span_insert(&parsed->slot_tree, slot);
	return 0;
}

int graph_parse_imported(struct graph_parser *p, json_t *json)
{
	struct slot_parser s = { p, .next_placeholder = HOST_SLOTS_BASE };
	struct parsed_graph *parsed = p->parsed;

	parsed->opaque = !json_is_false(json_object_get(json, "opaque"));
	parsed->slots = new_array(parsed->graph->count, sizeof(*parsed->slots));
	if (!parsed->slots)
		return no_memory();
	return parse_each(&s, json, "bindings", "binding", parse_slot) ?:
		       graph_parse_imported_nodes(p, json);
}
