// SPDX-License-Identifier: MIT
/* gmm graph show, and its text output. */
#include "graph.h"

#define size_at(json, key) size_of(number_at(json, key))

/* Replaces an index into @list by the name of that item. Cannot fail, since the key exists. */
static void resolve(json_t *json, const char *key, const json_t *list)
{
	if (json_is_integer(json_object_get(json, key)))
		json_object_set(
			json, key,
			json_object_get(json_array_get(list, number_at(json, key)), "name"));
}

static void resolve_names(const json_t *file)
{
	json_t *graph, *node, *operand;
	size_t g, n, i;

	json_array_foreach(json_object_get(file, "graphs"), g, graph) {
		json_array_foreach(json_object_get(graph, "nodes"), n, node) {
			resolve(node, "kernel", json_object_get(file, "kernels"));
			json_array_foreach(operands_of(node), i, operand)
				resolve(operand, "binding", json_object_get(graph, "bindings"));
		}
	}
}

static void print_kernel(const json_t *kernel)
{
	const char *kind = flag_at(kernel, "image") ? "GPU image" : "host only";

	print_line("%-9s %6lld  %s", flag_at(kernel, "host_call") ? "host call" : kind,
		   number_at(kernel, "params"), string_at(kernel, "name"));
}

static void print_binding(const json_t *binding)
{
	print_line("%-7s  %-6s  %-28s %10s  %s", string_at(binding, "role"),
		   string_at(binding, "place"), text_of_json(binding), size_at(binding, "bytes"),
		   string_at(binding, "name"));
}

static void print_dims(const json_t *node, const char *key)
{
	if (count_at(node, key))
		printf(", %s ", key);
	for (size_t i = 0; i < count_at(node, key); i++)
		printf("%s%lld", i ? "x" : "", json_integer_value(item_at(node, key, i)));
}

static void print_node(const json_t *node, size_t index)
{
	const json_t *each;
	size_t i;

	printf("%6zu  %s%s", index, string_at(node, "op"), string_at(node, "kernel") ? " " : "");
	print_escaped(stdout, string_at(node, "kernel") ?: "");
	if (json_object_get(node, "count"))
		printf(", count %lld", number_at(node, "count"));
	print_dims(node, "grid");
	print_dims(node, "block");
	if (number_at(node, "shared_bytes"))
		printf(", %s shared", size_at(node, "shared_bytes"));
	if (number_at(node, "bytes"))
		printf(", %s", size_at(node, "bytes"));
	json_array_foreach(json_object_get(node, "after"), i, each)
		printf("%s %lld%s", i ? "" : ", after", json_integer_value(each),
		       is_programmatic(node, each) ? " (programmatic)" : "");
	putchar('\n');

	json_array_foreach(operands_of(node), i, each) {
		printf("%10s%-7s", "", operand_use(each));
		print_escaped(stdout, string_at(each, "binding") ?: "(arena)");
		if (number_at(each, "offset"))
			printf(" + %lld", number_at(each, "offset"));
		if (string_at(each, "dtype"))
			printf(": %s", text_of_json(each));
		putchar('\n');
	}
}

static void print_graph(const json_t *graph)
{
	size_t bindings = count_at(graph, "bindings"), nodes = count_at(graph, "nodes");

	fputs("\nGraph ", stdout);
	print_escaped(stdout, string_at(graph, "name"));
	printf(": %zu binding%s, %zu node%s, %lld edge%s", bindings, plural(bindings), nodes,
	       plural(nodes), number_at(graph, "edges"), plural(number_at(graph, "edges")));
	if (number_at(graph, "scratch_bytes"))
		printf(", %s of scratch for a live peak of %s", size_at(graph, "scratch_bytes"),
		       size_at(graph, "scratch_peak_bytes"));

	printf("\n\n%-7s  %-6s  %-28s %10s  %s\n", "ROLE", "PLACE", "LAYOUT", "SIZE", "BINDING");
	for (size_t i = 0; i < bindings; i++)
		print_binding(item_at(graph, "bindings", i));
	printf("\n%6s  %s\n", "NODE", "OPERATION");
	for (size_t i = 0; i < nodes; i++)
		print_node(item_at(graph, "nodes", i), i);
}

static void print_imported(const json_t *imported)
{
	const json_t *arena = json_object_get(imported, "arena");
	json_int_t driver = number_at(imported, "driver"), storages = number_at(arena, "storages");
	json_int_t saved = number_at(arena, "saved_bytes"),
		   zeroed = number_at(arena, "zeroed_bytes");

	printf("Imported from CUDA, for %lld multiprocessors and a driver for CUDA %lld.%lld, with %s test\n",
	       number_at(imported, "processors"), driver / 1000, driver % 1000 / 10,
	       flag_at(imported, "test") ? "a" : "no");
	if (json_is_null(arena))
		return;
	printf("Arena of %s at %s, with %s in %lld storage%s: %s saved, %s zeroed, %s of weights\n",
	       size_at(arena, "capacity_bytes"), string_at(arena, "base"), size_at(arena, "bytes"),
	       storages, plural(storages), size_of(saved), size_of(zeroed),
	       size_of(number_at(arena, "bytes") - saved - zeroed));
}

static void print_text(const json_t *file)
{
	const json_t *device = json_object_get(file, "device");

	print_line("Captured on %s (%s)", string_at(device, "arch"), string_at(device, "model"));
	if (json_object_get(file, "imported"))
		print_imported(json_object_get(file, "imported"));
	if (count_at(file, "kernels"))
		printf("\n%-9s %6s  %s\n", "KIND", "PARAMS", "KERNEL");
	for (size_t i = 0; i < count_at(file, "kernels"); i++)
		print_kernel(item_at(file, "kernels", i));
	for (size_t i = 0; i < count_at(file, "graphs"); i++)
		print_graph(item_at(file, "graphs", i));
}

int cmd_graph_show(const struct args *args)
{
	json_t *file;

	if (args->json && args->dot)
		return usage_error("choose either --json or --dot");
	file = describe_graphs(args);
	if (!file)
		return EXIT_FAILURE;
	resolve_names(file);
	if (args->json)
		return print_json(file);
	if (args->dot)
		print_dot(file);
	else
		print_text(file);
	json_decref(file);
	return EXIT_SUCCESS;
}
