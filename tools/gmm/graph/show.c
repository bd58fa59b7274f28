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
