// SPDX-License-Identifier: MIT
/* gmm graph show --dot. Names appear only in labels, and never as identifiers. */
#include "graph.h"

/* More than can be read in a picture, and within what Graphviz takes as one string. */
#define NAME_BYTES 200
#define MAX_OPERANDS 8

/* Quotes, backslashes and HTML entities are special in a label. */
static void print_name(const char *name)
{
	char safe[NAME_BYTES + 1];
	bool cut = gmm_escape(safe, sizeof(safe), name) >= sizeof(safe);

	for (const char *c = safe; *c; c++) {
		if (*c == '"' || *c == '\\')
			putchar('\\');
		putchar(*c);
		if (*c == '&')
			fputs("amp;", stdout);
	}
	if (cut)
		fputs("...", stdout);
}

static void print_label(const json_t *node, size_t index)
{
	size_t count = json_array_size(operands_of(node));

	printf("%zu: ", index);
	print_name(string_at(node, "kernel") ?: string_at(node, "op"));
	fputs("\\n", stdout);
	for (size_t i = 0; i < count && i < MAX_OPERANDS; i++) {
		const json_t *operand = json_array_get(operands_of(node), i);

		printf("%s ", operand_use(operand));
		print_name(string_at(operand, "binding") ?: "(arena)");
		if (number_at(operand, "offset"))
			printf(" + %lld", number_at(operand, "offset"));
		if (string_at(operand, "dtype"))
			printf(": %s", text_of_json(operand));
		fputs("\\l", stdout);
	}
	if (count > MAX_OPERANDS)
		printf("and %zu more\\l", count - MAX_OPERANDS);
}

static void print_cluster(const json_t *graph, size_t id)
{
	const json_t *node, *edge;
	size_t i, k;

	printf("\tsubgraph cluster_%zu {\n\t\tlabel=\"", id);
	print_name(string_at(graph, "name"));
	puts("\";");
	json_array_foreach(json_object_get(graph, "nodes"), i, node) {
		printf("\t\tg%zun%zu [label=\"", id, i);
		print_label(node, i);
		printf("\"%s];\n", string_at(node, "kernel") ? "" : ", style=rounded");
		json_array_foreach(json_object_get(node, "after"), k, edge)
			printf("\t\tg%zun%lld -> g%zun%zu%s;\n", id, json_integer_value(edge), id,
			       i, is_programmatic(node, edge) ? " [style=dashed]" : "");
	}
	puts("\t}");
}

void print_dot(const json_t *file)
{
	puts("digraph gmm {\n\tnode [shape=box];");
	for (size_t i = 0; i < count_at(file, "graphs"); i++)
		print_cluster(item_at(file, "graphs", i), i);
	puts("}");
}
