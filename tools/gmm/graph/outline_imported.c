// SPDX-License-Identifier: MIT
/* What only a file of imported graphs has: its arena, and CUDA's nodes and edges. */
#include <stdio.h>

#include "layout.h"
#include "outline_reader.h"

/* Of a CUgraphEdgeData: where its type is, and the programmatic one. */
#define EDGE_TYPE_AT 2
#define EDGE_PROGRAMMATIC 1

#define WORD sizeof(uint64_t)

/* Adds @size to @sum, unless fewer bytes are @left. */
static bool count_bytes(const struct reader *r, json_int_t size, json_int_t left, json_int_t *sum)
{
	if (size < 0 || size > left)
		return refuse(r, "its arena has no room for a range of %lld bytes", size);
	*sum += size;
	return true;
}

static bool read_ranges(const struct reader *r, json_t *ranges, json_int_t *sum)
{
	const struct arena *arena = &r->outline->arena;
	json_int_t address, size;

	for (size_t i = 0; i < json_array_size(ranges); i++)
		if (!unpack(r, json_array_get(ranges, i), "[II!]", &address, &size) ||
		    !count_bytes(r, size, arena->bytes - arena->saved - arena->zeroed, sum))
			return false;
	return true;
}

static bool read_arena(const struct reader *r, json_t *json)
{
	struct arena *arena = &r->outline->arena;
	json_t *storages, *contents, *zeroes;
	json_int_t size;

	if (!unpack(r, json, "{s:I, s:I, s:o, s:o, s:o}", "base", &arena->base, "capacity",
		    &arena->capacity, "storages", &storages, "contents", &contents, "zeroes",
		    &zeroes) ||
	    !is_list(r, storages, "storages") || !is_list(r, contents, "contents") ||
	    !is_list(r, zeroes, "zeroes"))
		return false;
	if (arena->base <= 0 || arena->capacity <= 0)
		return refuse(r, "its arena has no addresses");
	arena->nr_storages = json_array_size(storages);
	for (size_t i = 0; i < arena->nr_storages; i++)
		if (!unpack(r, json_array_get(storages, i), "{s:I}", "bytes", &size) ||
		    !count_bytes(r, size, arena->capacity - arena->bytes, &arena->bytes))
			return false;
	return read_ranges(r, contents, &arena->saved) && read_ranges(r, zeroes, &arena->zeroed);
}

bool read_imported_manifest(struct reader *r)
{
	struct outline *o = r->outline;
	json_t *arena;

	return unpack(r, o->manifest, "{s:i, s:i, s:b, s:o}", "processors", &o->processors,
		      "driver", &o->driver, "test", &o->has_test, "arena", &arena) &&
	       (json_is_null(arena) || read_arena(r, arena));
}

static uint64_t byte_at(const char *hex, size_t at)
{
	return strtoul((char[]){ hex[2 * at], hex[2 * at + 1], '\0' }, NULL, 16);
}

static bool read_edge_data(const struct reader *r, json_t *list, struct node *node)
{
	node->programmatic = json_array();
	if (!node->programmatic)
		return refuse(r, "out of memory");
	if (json_array_size(list) > json_array_size(node->after))
		return refuse(r, "there is no edge %zu", json_array_size(list) - 1);
	for (size_t i = 0; i < json_array_size(list); i++) {
		json_int_t edge;
		const char *hex;

		if (!unpack(r, json_array_get(list, i), "[Is!]", &edge, &hex) ||
		    !is_index(r, edge, json_array_size(node->after), "edge"))
			return false;
		if (!is_hex(hex))
			return refuse(r, "the data of edge %lld is not bytes in hex", edge);
		if (strlen(hex) / 2 > EDGE_TYPE_AT &&
		    byte_at(hex, EDGE_TYPE_AT) == EDGE_PROGRAMMATIC &&
		    json_array_append(node->programmatic, json_array_get(node->after, edge)))
			return refuse(r, "out of memory");
	}
	return true;
}

bool is_programmatic(const struct node *node, json_int_t from)
{
	for (size_t i = 0; i < json_array_size(node->programmatic); i++)
		if (json_integer_value(json_array_get(node->programmatic, i)) == from)
			return true;
	return false;
}

static bool make_room(const struct reader *r, struct node *node, size_t pointers)
{
	node->pointers = calloc(pointers + 1, sizeof(*node->pointers));
	return node->pointers || refuse(r, "out of memory");
}

/* False if it lies outside the arena. */
static bool add_pointer(const struct reader *r, struct node *node, const char *use, uint64_t addr)
{
	const struct arena *arena = &r->outline->arena;
	struct pointer pointer = { use, NULL, addr - arena->base };

	if (pointer.offset >= (uint64_t)arena->capacity)
		return false;
	for (size_t i = 0; i < r->graph->nr_bindings && !pointer.binding; i++) {
		const struct binding *binding = &r->graph->bindings[i];

		if (binding->address &&
		    addr - binding->address < (uint64_t)layout_span(binding->layout))
			pointer = (struct pointer){ use, binding, addr - binding->address };
	}
	node->pointers[node->nr_pointers++] = pointer;
	return true;
}

bool read_imported_args(struct reader *r, size_t graph)
{
	char name[32], *bytes = NULL, *hex = NULL;
	size_t index, size = 0;
	bool read;

	snprintf(name, sizeof(name), "args.%zu", graph);
	read = gmm_checkpoint_find(r->file, name, &index) || read_bytes(r, name, &bytes, &size);
	if (read)
		hex = calloc(size + 1, 2);
	for (size_t i = 0; hex && i < size; i++) {
		hex[2 * i] = "0123456789abcdef"[(unsigned char)bytes[i] >> 4];
		hex[2 * i + 1] = "0123456789abcdef"[bytes[i] & 15];
	}
	free(bytes);
	r->args = r->graph->args = hex;
	return read && (hex || refuse(r, "out of memory"));
}

static bool take_args(struct reader *r, json_int_t size, struct node *node)
{
	if (size < 0 || strnlen(r->args, 2 * (size_t)size) != 2 * (size_t)size)
		return refuse(r, "the graph's args end before its own do");
	node->args = node->own_args = strndup(r->args, 2 * size);
	r->args += 2 * size;
	return node->args || refuse(r, "out of memory");
}

static bool read_launch(struct reader *r, json_t *json, struct node *node)
{
	json_int_t kernel, size, *grid = node->grid, *block = node->block;

	if (!unpack(r, json, "{s:I, s:[III!], s:[III!], s:I, s:I}", "kernel", &kernel, "grid", grid,
		    grid + 1, grid + 2, "block", block, block + 1, block + 2, "shared",
		    &node->shared, "args_size", &size) ||
	    !is_index(r, kernel, r->outline->nr_kernels, "kernel") || !take_args(r, size, node) ||
	    !make_room(r, node, size / WORD))
		return false;
	if (node->shared < 0)
		return refuse(r, "its \"shared\" is negative");
	node->kernel = &r->outline->kernels[kernel];
	for (size_t i = 0; i < size / WORD; i++) {
		uint64_t word = 0;

		for (size_t k = 0; k < WORD; k++)
			word |= byte_at(node->args, i * WORD + k) << 8 * k;
		add_pointer(r, node, "has", word);
	}
	return true;
}

static bool read_side(const struct reader *r, json_t *json, struct node *node, const char *use)
{
	json_int_t at, binding = 0;

	if (!unpack(r, json, "{s:I, s?I}", "at", &at, "binding", &binding))
		return false;
	if (!json_object_get(json, "binding"))
		return add_pointer(r, node, use, at) ||
		       refuse(r, "it %s %#llx, which lies outside the arena", use, at);
	if (!is_index(r, binding, r->graph->nr_bindings, "binding"))
		return false;
	node->pointers[node->nr_pointers++] =
		(struct pointer){ use, &r->graph->bindings[binding], at };
	return is_index(r, at, layout_span(r->graph->bindings[binding].layout), "offset");
}

static bool read_transfer(const struct reader *r, json_t *json, struct node *node, bool copy)
{
	json_int_t factors[3];
	json_t *dst, *src;

	if (!unpack(r, json, "{s:[III!], s:o}", "extent", factors, factors + 1, factors + 2, "dst",
		    &dst) ||
	    !make_room(r, node, 2) || !read_side(r, dst, node, "writes"))
		return false;
	node->bytes = 1;
	for (size_t i = 0; i < ARRAY_SIZE(factors); i++)
		if (factors[i] < 0 || __builtin_mul_overflow(node->bytes, factors[i], &node->bytes))
			return refuse(r, "its extent is no size");
	return !copy || (unpack(r, json, "{s:o}", "src", &src) && read_side(r, src, node, "reads"));
}

bool read_imported_node(struct reader *r, json_t *indices, struct node *node)
{
	json_t *steps = json_object_get(r->graph->json, "steps"), *json, *edge_data;
	json_int_t step;
	bool copy;

	if (!unpack(r, indices, "[I]", &step) || !is_index(r, step, json_array_size(steps), "step"))
		return false;
	json = json_array_get(steps, step);
	json_array_remove(indices, 0);
	node->after = indices;
	if (!read_after(r, node->after) ||
	    !unpack(r, json, "{s:s, s:o}", "op", &node->op, "edge_data", &edge_data) ||
	    !is_list(r, edge_data, "edge_data") || !read_edge_data(r, edge_data, node))
		return false;
	copy = !strcmp(node->op, "cuda.copy");
	if (!strcmp(node->op, "cuda.kernel"))
		return read_launch(r, json, node);
	if (copy || !strcmp(node->op, "cuda.memset"))
		return read_transfer(r, json, node, copy);
	return !strcmp(node->op, "cuda.empty") ||
	       refuse(r, "operation \"%.40s\" is unknown", node->op);
}
