// SPDX-License-Identifier: MIT
/* Reads "Graph files" of Documentation/formats.rst. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "layout.h"
#include "outline_reader.h"

#define JSON_MAX 100000000 /* as in the library */

void say_why(const struct reader *r, const char *format, ...)
{
	char graph[128] = "", item[48] = "", cause[512];
	va_list list;

	va_start(list, format);
	vsnprintf(cause, sizeof(cause), format, list);
	va_end(list);

	if (r->graph)
		snprintf(graph, sizeof(graph), "graph \"%.100s\": ", r->graph->name);
	if (r->item)
		snprintf(item, sizeof(item), "%s %zu: ", r->item, r->index);
	complain("%s: %s%s%s", r->path, graph, item, cause);
}

static bool read_each(struct reader *r, json_t *list, const char *item,
		      bool (*read)(struct reader *r, json_t *json))
{
	r->item = item;
	for (r->index = 0; r->index < json_array_size(list); r->index++)
		if (!read(r, json_array_get(list, r->index)))
			return false;
	r->item = NULL;
	return true;
}

bool read_bytes(const struct reader *r, const char *name, char **bytes, size_t *size)
{
	struct gmm_entry entry = { .size = sizeof(entry) };
	size_t index;

	*bytes = NULL;
	if (gmm_checkpoint_find(r->file, name, &index) ||
	    gmm_checkpoint_entry(r->file, index, &entry) || !entry.bytes || entry.view_of)
		return refuse(r, "its \"%s\" is missing", name);
	if (strncmp(name, "args.", strlen("args.")) != 0 && entry.bytes > JSON_MAX)
		return refuse(r, "its \"%s\" has %llu bytes; the limit is %d", name,
			      (unsigned long long)entry.bytes, JSON_MAX);
	*size = entry.bytes;
	*bytes = malloc(*size);
	if (!*bytes)
		return refuse(r, "out of memory");
	if (!gmm_checkpoint_read(r->file, index, 0, *bytes, *size, 0))
		return true;
	report_failure();
	return false;
}

static bool read_json(const struct reader *r, const char *name, json_t **json)
{
	json_error_t error;
	size_t size;
	char *text;
	bool read = read_bytes(r, name, &text, &size);

	if (read)
		*json = json_loadb(text, size, JSON_REJECT_DUPLICATES, &error);
	free(text);
	return read && (*json || refuse(r, "its \"%s\" is not JSON: %s", name, error.text));
}

static bool read_dims(json_t *list, uint32_t ndim, int64_t *dims)
{
	if (!json_is_array(list) || json_array_size(list) != ndim || ndim > GMM_MAX_DIMS)
		return false;
	for (uint32_t i = 0; i < ndim; i++) {
		dims[i] = json_integer_value(json_array_get(list, i));
		if (!json_is_integer(json_array_get(list, i)) || dims[i] < 0)
			return false;
	}
	return true;
}

/* The number, from 1, that @spell gives this name; or 0. */
static uint32_t number_of(const char *name, const char *(*spell)(uint32_t number))
{
	for (uint32_t number = 1; spell(number); number++)
		if (!strcmp(name, spell(number)))
			return number;
	return 0;
}

static bool read_layout(struct reader *r, json_t *json)
{
	struct gmm_tensor *layout = &r->graph->layouts[r->index];
	json_t *shape, *strides;
	const char *dtype;

	if (!unpack(r, json, "{s:s, s:o, s:o}", "dtype", &dtype, "shape", &shape, "strides",
		    &strides))
		return false;
	layout->dtype = number_of(dtype, gmm_dtype_name);
	layout->ndim = json_array_size(shape);
	if (!layout->dtype)
		return refuse(r, "dtype \"%.40s\" is unknown", dtype);
	if (!read_dims(shape, layout->ndim, layout->shape) ||
	    !read_dims(strides, layout->ndim, layout->strides))
		return refuse(r, "its shape and strides are not two equal lists of up to %d sizes",
			      GMM_MAX_DIMS);
	return layout_span(layout) >= 0 || refuse(r, "it is too large");
}

static bool read_binding(struct reader *r, json_t *json)
{
	struct graph *graph = r->graph;
	struct binding *binding = &graph->bindings[r->index];
	json_int_t layout, address = 0;
	const char *role;

	if (!unpack(r, json, "{s:s, s:s, s:s, s:I, s?I}", "name", &binding->name, "role", &role,
		    "place", &binding->place, "layout", &layout, "address", &address) ||
	    !is_index(r, layout, graph->nr_layouts, "layout"))
		return false;
	binding->layout = &graph->layouts[layout];
	binding->address = address;
	binding->role = number_of(role, gmm_role_name);
	if (!binding->role)
		return refuse(r, "role \"%.40s\" is unknown", role);
	if (strcmp(binding->place, "host") != 0 && strcmp(binding->place, "device") != 0)
		return refuse(r, "place \"%.40s\" is unknown", binding->place);
	if (binding->role == GMM_ROLE_SCRATCH)
		graph->scratch_bytes += layout_span(binding->layout);
	return true;
}

bool read_after(const struct reader *r, json_t *after)
{
	json_int_t last = -1;

	if (!is_list(r, after, "after"))
		return false;
	for (size_t i = 0; i < json_array_size(after); i++) {
		json_int_t index;

		if (!unpack(r, json_array_get(after, i), "I", &index))
			return false;
		if ((uint64_t)index >= r->index)
			return refuse(r, "it waits for node %lld, which is not an earlier one",
				      (long long)index);
		if (index <= last)
			return refuse(r, "its \"after\" does not rise");
		last = index;
	}
	r->graph->nr_edges += json_array_size(after);
	return true;
}

static bool read_operand(const struct reader *r, json_t *json, struct operand *operand)
{
	const struct graph *graph = r->graph;
	json_int_t binding, offset, layout;
	int64_t span;

	if (!unpack(r, json, "[III!]", &binding, &offset, &layout) ||
	    !is_index(r, binding, graph->nr_bindings, "binding") ||
	    !is_index(r, layout, graph->nr_layouts, "layout"))
		return false;
	operand->binding = &graph->bindings[binding];
	operand->layout = &graph->layouts[layout];
	operand->offset = offset;

	span = layout_span(operand->layout);
	if (offset < 0 || (span && offset > layout_span(operand->binding->layout) - span))
		return refuse(r, "%s at offset %lld lies outside \"%.100s\"",
			      text_of(operand->layout), (long long)offset, operand->binding->name);
	return true;
}

/* Finds the node's kernel, if it has one, and checks the number of its operands. */
static bool read_op(const struct reader *r, json_t *json, struct node *node)
{
	size_t takes = 1;

	if (!strcmp(node->op, "kernel")) {
		json_int_t kernel, count;

		if (!unpack(r, json, "{s:I, s:I}", "kernel", &kernel, "count", &count) ||
		    !is_index(r, kernel, r->outline->nr_kernels, "kernel"))
			return false;
		node->kernel = &r->outline->kernels[kernel];
		node->count = count;
		takes = json_array_size(node->kernel->params);
	} else if (!strcmp(node->op, "cast")) {
		takes = node->nr_operands + node->nr_operands % 2;
	} else if (!strcmp(node->op, "copy")) {
		takes = 2;
	} else if (strcmp(node->op, "fill") != 0 && strcmp(node->op, "put") != 0) {
		return refuse(r, "operation \"%.40s\" is unknown", node->op);
	}
	return node->nr_operands == takes ||
	       refuse(r, "it has %zu operand%s, and needs %zu", node->nr_operands,
		      plural(node->nr_operands), takes);
}

static bool writes(const struct node *node, size_t operand)
{
	if (!node->kernel)
		return operand % 2 == 0;
	return json_is_true(
		json_object_get(json_array_get(node->kernel->params, operand), "write"));
}

static bool read_node(struct reader *r, json_t *json)
{
	struct node *node = &r->graph->nodes[r->index];
	json_t *operands;

	if (r->outline->imported)
		return read_imported_node(r, json, node);
	node->args = "";
	if (!unpack(r, json, "{s:s, s:o, s?s}", "op", &node->op, "after", &node->after, "args",
		    &node->args) ||
	    !read_after(r, node->after))
		return false;
	if (!is_hex(node->args))
		return refuse(r, "its args are not bytes in hex");

	if (!unpack(r, json, "{s:o}", "operands", &operands) || !is_list(r, operands, "operands"))
		return false;
	node->operands = room_for(r, operands, sizeof(*node->operands), &node->nr_operands);
	if (!node->operands || !read_op(r, json, node))
		return false;
	for (size_t i = 0; i < node->nr_operands; i++) {
		if (!read_operand(r, json_array_get(operands, i), &node->operands[i]))
			return false;
		node->operands[i].written = writes(node, i);
	}
	return true;
}

static bool read_graph(struct reader *r, size_t index)
{
	json_t *layouts, *bindings, *nodes;
	struct graph *g = r->graph;
	json_int_t peak;
	char name[32];

	snprintf(name, sizeof(name), "graph.%zu", index);
	if (!read_json(r, name, &g->json) ||
	    !unpack(r, g->json, "{s:o, s:o, s:o, s:I}", "layouts", &layouts, "bindings", &bindings,
		    "nodes", &nodes, "scratch_peak", &peak) ||
	    !is_list(r, layouts, "layouts") || !is_list(r, bindings, "bindings") ||
	    !is_list(r, nodes, "nodes"))
		return false;
	if (peak < 0)
		return refuse(r, "its \"scratch_peak\" is negative");
	g->scratch_peak = peak;
	if (r->outline->imported && !read_imported_args(r, index))
		return false;

	return (g->layouts = room_for(r, layouts, sizeof(*g->layouts), &g->nr_layouts)) &&
	       (g->bindings = room_for(r, bindings, sizeof(*g->bindings), &g->nr_bindings)) &&
	       (g->nodes = room_for(r, nodes, sizeof(*g->nodes), &g->nr_nodes)) &&
	       read_each(r, layouts, "layout", read_layout) &&
	       read_each(r, bindings, "binding", read_binding) &&
	       read_each(r, nodes, "node", read_node);
}

static bool read_graphs(struct reader *r, json_t *names, const char *only)
{
	struct outline *outline = r->outline;
	size_t count = 0;

	outline->graphs = room_for(r, names, sizeof(*outline->graphs), &count);
	if (!outline->graphs)
		return false;
	for (size_t i = 0; i < count; i++) {
		const char *name = json_string_value(json_array_get(names, i));

		if (!name)
			return refuse(r, "the name of graph %zu is not a string", i);
		if (only && strcmp(name, only) != 0)
			continue;
		r->graph = &outline->graphs[outline->nr_graphs++];
		r->graph->name = name;
		if (!read_graph(r, i))
			return false;
		r->graph = NULL;
	}
	if (only && !outline->nr_graphs)
		return refuse(r, "it has no graph \"%.100s\"; \"gmm graph show\" lists them", only);
	return outline->nr_graphs || refuse(r, "it holds no graph");
}

static bool read_kernel(struct reader *r, json_t *json)
{
	struct kernel *kernel = &r->outline->kernels[r->index];
	int host_call = 0, write;
	json_t *image = NULL;
	char name[32];
	size_t index;

	if (!unpack(r, json, "{s:s, s:o, s?b, s?o}", "name", &kernel->name, "params",
		    &kernel->params, "host_call", &host_call, "image", &image) ||
	    !is_list(r, kernel->params, "params"))
		return false;
	for (size_t i = 0; !r->outline->imported && i < json_array_size(kernel->params); i++)
		if (!unpack(r, json_array_get(kernel->params, i), "{s:b}", "write", &write))
			return false;
	kernel->host_call = host_call;
	kernel->has_image = image;
	if (!image)
		return true;

	if (!json_is_integer(image))
		return refuse(r, "its \"image\" is not an index");
	snprintf(name, sizeof(name), "image.%lld", (long long)json_integer_value(image));
	return !gmm_checkpoint_find(r->file, name, &index) ||
	       refuse(r, "its \"%s\" is missing", name);
}

static const char *kind_of(const struct gmm_checkpoint *file)
{
	const char *key, *value;

	for (size_t i = 0; !gmm_checkpoint_metadata(file, i, &key, &value, NULL); i++)
		if (!strcmp(key, "gmm.kind"))
			return value;
	return "";
}

static bool read_file(struct reader *r, const char *only)
{
	struct outline *o = r->outline;
	json_t *kernels, *graphs;

	o->imported = !strcmp(kind_of(r->file), "cuda-graph");
	if (!*kind_of(r->file))
		return refuse(r, "it holds tensors, not a graph; \"gmm ls\" lists those");
	if (!o->imported && strcmp(kind_of(r->file), "graph") != 0)
		return refuse(r, "its gmm.kind needs a newer gmm");
	if (!read_json(r, "manifest", &o->manifest) ||
	    !unpack(r, o->manifest, "{s:{s:s, s:s}, s:o, s:o}", "device", "arch", &o->arch, "model",
		    &o->model, "kernels", &kernels, "graphs", &graphs) ||
	    !is_list(r, kernels, "kernels") || !is_list(r, graphs, "graphs") ||
	    (o->imported && !read_imported_manifest(r)))
		return false;
	o->kernels = room_for(r, kernels, sizeof(*o->kernels), &o->nr_kernels);
	return o->kernels && read_each(r, kernels, "kernel", read_kernel) &&
	       read_graphs(r, graphs, only);
}

int outline_read(const char *path, const char *only, struct outline *outline)
{
	struct reader r = { .path = path, .outline = outline };
	bool ok;

	*outline = (struct outline){};
	if (gmm_checkpoint_open(path, &r.file))
		return report_failure();
	ok = read_file(&r, only);
	gmm_checkpoint_close(r.file);
	return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}

void outline_free(struct outline *outline)
{
	for (size_t i = 0; i < outline->nr_graphs; i++) {
		struct graph *graph = &outline->graphs[i];

		for (size_t n = 0; n < graph->nr_nodes; n++) {
			free(graph->nodes[n].operands);
			free(graph->nodes[n].pointers);
			free(graph->nodes[n].own_args);
			json_decref(graph->nodes[n].programmatic);
		}
		free(graph->nodes);
		free(graph->args);
		free(graph->bindings);
		free(graph->layouts);
		json_decref(graph->json);
	}
	free(outline->graphs);
	free(outline->kernels);
	json_decref(outline->manifest);
}
