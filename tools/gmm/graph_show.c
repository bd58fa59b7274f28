// SPDX-License-Identifier: MIT
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "layout.h"
#include "outline.h"

static void print_kernels(const struct outline *outline)
{
	if (outline->nr_kernels)
		printf("\n%-9s %6s  %s\n", "KIND", "PARAMS", "KERNEL");
	for (size_t i = 0; i < outline->nr_kernels; i++) {
		const struct kernel *kernel = &outline->kernels[i];
		const char *kind = kernel->has_image ? "GPU image" : "host only";

		printf("%-9s %6zu  ", kernel->host_call ? "host call" : kind,
		       json_array_size(kernel->params));
		print_escaped(stdout, kernel->name);
		putchar('\n');
	}
}

static void print_binding(const struct binding *binding)
{
	printf("%-7s  %-6s  %-28s %10s  ", gmm_role_name(binding->role), binding->place,
	       text_of(binding->layout), size_of(layout_span(binding->layout)));
	print_escaped(stdout, binding->name);
	putchar('\n');
}

static void print_size(const struct node *node)
{
	const json_int_t *grid = node->grid, *block = node->block;

	if (node->kernel && !is_imported(node))
		printf(", count %" PRIu64, node->count);
	else if (node->kernel)
		printf(", grid %lldx%lldx%lld, block %lldx%lldx%lld", grid[0], grid[1], grid[2],
		       block[0], block[1], block[2]);
	if (node->shared)
		printf(", %s shared", size_of(node->shared));
	if (node->bytes)
		printf(", %s", size_of(node->bytes));
}

static void print_use(const char *use, const struct binding *binding, uint64_t offset)
{
	printf("%10s%-7s", "", use);
	print_escaped(stdout, binding ? binding->name : "(arena)");
	if (offset)
		printf(" + %" PRIu64, offset);
}

static void print_node(const struct node *node, size_t index)
{
	printf("%6zu  %s", index, node->op);
	if (node->kernel) {
		putchar(' ');
		print_escaped(stdout, node->kernel->name);
	}
	print_size(node);
	for (size_t i = 0; i < json_array_size(node->after); i++) {
		long long from = json_integer_value(json_array_get(node->after, i));

		printf("%s %lld%s", i ? "" : ", after", from,
		       is_programmatic(node, from) ? " (programmatic)" : "");
	}
	putchar('\n');

	for (size_t i = 0; i < node->nr_operands; i++) {
		const struct operand *operand = &node->operands[i];

		print_use(operand->written ? "writes" : "reads", operand->binding, operand->offset);
		printf(": %s\n", text_of(operand->layout));
	}
	for (size_t i = 0; i < node->nr_pointers; i++) {
		const struct pointer *pointer = &node->pointers[i];

		print_use(pointer->use, pointer->binding, pointer->offset);
		putchar('\n');
	}
}

static void print_graph(const struct graph *graph)
{
	fputs("\nGraph ", stdout);
	print_escaped(stdout, graph->name);
	printf(": %zu binding%s, %zu node%s, %zu edge%s", graph->nr_bindings,
	       plural(graph->nr_bindings), graph->nr_nodes, plural(graph->nr_nodes),
	       graph->nr_edges, plural(graph->nr_edges));
	if (graph->scratch_bytes)
		printf(", %s of scratch for a live peak of %s", size_of(graph->scratch_bytes),
		       size_of(graph->scratch_peak));

	printf("\n\n%-7s  %-6s  %-28s %10s  %s\n", "ROLE", "PLACE", "LAYOUT", "SIZE", "BINDING");
	for (size_t i = 0; i < graph->nr_bindings; i++)
		print_binding(&graph->bindings[i]);
	printf("\n%6s  %s\n", "NODE", "OPERATION");
	for (size_t i = 0; i < graph->nr_nodes; i++)
		print_node(&graph->nodes[i], i);
}

static void print_imported(const struct outline *outline)
{
	const struct arena *arena = &outline->arena;

	printf("Imported from CUDA, for %d multiprocessors and a driver for CUDA %d.%d, with %s test\n",
	       outline->processors, outline->driver / 1000, outline->driver % 1000 / 10,
	       outline->has_test ? "a" : "no");
	if (!arena->base)
		return;
	printf("Arena of %s at %#llx, with %s in %zu storage%s: %s saved, %s zeroed, %s of weights\n",
	       size_of(arena->capacity), arena->base, size_of(arena->bytes), arena->nr_storages,
	       plural(arena->nr_storages), size_of(arena->saved), size_of(arena->zeroed),
	       size_of(arena->bytes - arena->saved - arena->zeroed));
}

static void print_text(const struct outline *outline)
{
	fputs("Captured on ", stdout);
	print_escaped(stdout, outline->arch);
	fputs(" (", stdout);
	print_escaped(stdout, outline->model);
	puts(")");
	if (outline->imported)
		print_imported(outline);
	print_kernels(outline);
	for (size_t i = 0; i < outline->nr_graphs; i++)
		print_graph(&outline->graphs[i]);
}

/* A JSON list of what @convert makes of each element; NULL if memory runs out. */
#define list_of(convert, array, count)                                             \
	({                                                                         \
		json_t *list_ = json_array();                                      \
                                                                                   \
		for (size_t i_ = 0; list_ && i_ < (count); i_++) {                 \
			if (json_array_append_new(list_, convert(&(array)[i_]))) { \
				json_decref(list_);                                \
				list_ = NULL;                                      \
			}                                                          \
		}                                                                  \
		list_;                                                             \
	})

static json_t *dim_json(const int64_t *dim)
{
	return json_integer(*dim);
}

/* Takes both over. */
static json_t *with_keys(json_t *json, json_t *keys)
{
	if (json_object_update(json, keys)) {
		json_decref(json);
		json = NULL;
	}
	json_decref(keys);
	return json;
}

static json_t *with_layout(json_t *json, const struct gmm_tensor *layout)
{
	return with_keys(json,
			 json_pack("{s:s, s:o, s:o}", "dtype", gmm_dtype_name(layout->dtype),
				   "shape", list_of(dim_json, layout->shape, layout->ndim),
				   "strides", list_of(dim_json, layout->strides, layout->ndim)));
}

static json_t *binding_json(const struct binding *binding)
{
	json_t *json = json_pack("{s:s, s:s, s:s, s:I}", "name", binding->name, "role",
				 gmm_role_name(binding->role), "place", binding->place, "bytes",
				 (json_int_t)layout_span(binding->layout));

	if (binding->address)
		json = with_keys(json, json_pack("{s:I}", "address", (json_int_t)binding->address));
	return with_layout(json, binding->layout);
}

static json_t *operand_json(const struct operand *operand)
{
	return with_layout(json_pack("{s:s, s:I, s:b}", "binding", operand->binding->name, "offset",
				     (json_int_t)operand->offset, "write", operand->written),
			   operand->layout);
}

static json_t *pointer_json(const struct pointer *pointer)
{
	return json_pack("{s:s, s:s?, s:I}", "use", pointer->use, "binding",
			 pointer->binding ? pointer->binding->name : NULL, "offset",
			 (json_int_t)pointer->offset);
}

static json_t *imported_node_json(const struct node *node)
{
	const json_int_t *grid = node->grid, *block = node->block;
	json_t *json = json_pack("{s:s, s:O, s:O, s:o}", "op", node->op, "after", node->after,
				 "programmatic", node->programmatic, "pointers",
				 list_of(pointer_json, node->pointers, node->nr_pointers));

	if (!node->kernel)
		return with_keys(json, json_pack("{s:I}", "bytes", node->bytes));
	return with_keys(json, json_pack("{s:s, s:[III], s:[III], s:I, s:s}", "kernel",
					 node->kernel->name, "grid", grid[0], grid[1], grid[2],
					 "block", block[0], block[1], block[2], "shared",
					 node->shared, "args", node->args));
}

static json_t *node_json(const struct node *node)
{
	json_t *operands;

	if (is_imported(node))
		return imported_node_json(node);
	operands = list_of(operand_json, node->operands, node->nr_operands);
	if (!node->kernel)
		return json_pack("{s:s, s:O, s:s, s:o}", "op", node->op, "after", node->after,
				 "args", node->args, "operands", operands);
	return json_pack("{s:s, s:s, s:I, s:O, s:s, s:o}", "op", node->op, "kernel",
			 node->kernel->name, "count", (json_int_t)node->count, "after", node->after,
			 "args", node->args, "operands", operands);
}

static json_t *graph_json(const struct graph *graph)
{
	return json_pack("{s:s, s:I, s:I, s:I, s:o, s:o}", "name", graph->name, "edges",
			 (json_int_t)graph->nr_edges, "scratch_bytes",
			 (json_int_t)graph->scratch_bytes, "scratch_peak",
			 (json_int_t)graph->scratch_peak, "bindings",
			 list_of(binding_json, graph->bindings, graph->nr_bindings), "nodes",
			 list_of(node_json, graph->nodes, graph->nr_nodes));
}

static json_t *kernel_json(const struct kernel *kernel)
{
	return json_pack("{s:s, s:I, s:b, s:b}", "name", kernel->name, "params",
			 (json_int_t)json_array_size(kernel->params), "image", kernel->has_image,
			 "host_call", kernel->host_call);
}

static json_t *arena_json(const struct arena *arena)
{
	if (!arena->base)
		return json_null();
	return json_pack("{s:I, s:I, s:I, s:I, s:I, s:I}", "base", arena->base, "capacity",
			 arena->capacity, "storages", (json_int_t)arena->nr_storages, "bytes",
			 arena->bytes, "saved", arena->saved, "zeroed", arena->zeroed);
}

static json_t *outline_json(const struct outline *o)
{
	json_t *json = json_pack("{s:{s:s, s:s}}", "device", "arch", o->arch, "model", o->model);

	if (o->imported)
		json = with_keys(json,
				 json_pack("{s:{s:i, s:i, s:b, s:o}}", "imported", "processors",
					   o->processors, "driver", o->driver, "test", o->has_test,
					   "arena", arena_json(&o->arena)));
	return with_keys(json, json_pack("{s:o, s:o}", "kernels",
					 list_of(kernel_json, o->kernels, o->nr_kernels), "graphs",
					 list_of(graph_json, o->graphs, o->nr_graphs)));
}

static int show(const struct args *args, const struct outline *o)
{
	if (args->json)
		return print_json(outline_json(o));
	if (args->dot)
		print_dot(o);
	else
		print_text(o);
	return EXIT_SUCCESS;
}

int cmd_graph_show(const struct args *args)
{
	struct outline outline;
	int status;

	if (args->json && args->dot) {
		complain("choose either --json or --dot");
		return EXIT_USAGE;
	}
	status = outline_read(args->operands[0], args->graph, &outline);
	if (!status)
		status = show(args, &outline);
	outline_free(&outline);
	return status;
}
