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

static void print_node(const struct node *node, size_t index)
{
	printf("%6zu  %s", index, node->op);
	if (node->kernel) {
		putchar(' ');
		print_escaped(stdout, node->kernel->name);
		printf(", count %" PRIu64, node->count);
	}
	for (size_t i = 0; i < json_array_size(node->after); i++)
		printf("%s %lld", i ? "" : ", after",
		       (long long)json_integer_value(json_array_get(node->after, i)));
	putchar('\n');

	for (size_t i = 0; i < node->nr_operands; i++) {
		const struct operand *operand = &node->operands[i];

		printf("%10s%-7s", "", operand->written ? "writes" : "reads");
		print_escaped(stdout, operand->binding->name);
		if (operand->offset)
			printf(" + %" PRIu64, operand->offset);
		printf(": %s\n", text_of(operand->layout));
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

static void print_text(const struct outline *outline)
{
	fputs("Captured on ", stdout);
	print_escaped(stdout, outline->arch);
	fputs(" (", stdout);
	print_escaped(stdout, outline->model);
	puts(")");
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

/* Takes @json over, and adds a layout's keys to it. */
static json_t *with_layout(json_t *json, const struct gmm_tensor *layout)
{
	json_t *keys = json_pack("{s:s, s:o, s:o}", "dtype", gmm_dtype_name(layout->dtype), "shape",
				 list_of(dim_json, layout->shape, layout->ndim), "strides",
				 list_of(dim_json, layout->strides, layout->ndim));

	if (json_object_update(json, keys)) {
		json_decref(json);
		json = NULL;
	}
	json_decref(keys);
	return json;
}

static json_t *binding_json(const struct binding *binding)
{
	return with_layout(json_pack("{s:s, s:s, s:s, s:I}", "name", binding->name, "role",
				     gmm_role_name(binding->role), "place", binding->place, "bytes",
				     (json_int_t)layout_span(binding->layout)),
			   binding->layout);
}

static json_t *operand_json(const struct operand *operand)
{
	return with_layout(json_pack("{s:s, s:I, s:b}", "binding", operand->binding->name, "offset",
				     (json_int_t)operand->offset, "write", operand->written),
			   operand->layout);
}

static json_t *node_json(const struct node *node)
{
	json_t *operands = list_of(operand_json, node->operands, node->nr_operands);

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

static int show(const struct args *args, const struct outline *o)
{
	if (args->json)
		return print_json(json_pack(
			"{s:{s:s, s:s}, s:o, s:o}", "device", "arch", o->arch, "model", o->model,
			"kernels", list_of(kernel_json, o->kernels, o->nr_kernels), "graphs",
			list_of(graph_json, o->graphs, o->nr_graphs)));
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
