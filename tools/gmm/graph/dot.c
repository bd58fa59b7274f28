// SPDX-License-Identifier: MIT
/* An outline in Graphviz's language. Names appear only in labels, and never as identifiers. */
#include <inttypes.h>
#include <stdio.h>

#include "layout.h"
#include "outline.h"

/* More than can be read in a picture, and within what Graphviz takes as one string. */
#define NAME_BYTES 200
#define MOST_OPERANDS 8

/* A label gives meanings to quotes, to backslashes and to HTML's entities. */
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

static void print_label(const struct node *node, size_t index)
{
	size_t count = node->nr_operands + node->nr_pointers;

	printf("%zu: ", index);
	print_name(node->kernel ? node->kernel->name : node->op);
	fputs("\\n", stdout);
	for (size_t i = 0; i < node->nr_operands && i < MOST_OPERANDS; i++) {
		const struct operand *operand = &node->operands[i];

		fputs(operand->written ? "writes " : "reads ", stdout);
		print_name(operand->binding->name);
		if (operand->offset)
			printf(" + %" PRIu64, operand->offset);
		printf(": %s\\l", text_of(operand->layout));
	}
	for (size_t i = 0; i < node->nr_pointers && i < MOST_OPERANDS; i++) {
		const struct pointer *pointer = &node->pointers[i];

		printf("%s ", pointer->use);
		print_name(pointer->binding ? pointer->binding->name : "(arena)");
		if (pointer->offset)
			printf(" + %" PRIu64, pointer->offset);
		fputs("\\l", stdout);
	}
	if (count > MOST_OPERANDS)
		printf("and %zu more\\l", count - MOST_OPERANDS);
}

static void print_cluster(const struct graph *graph, size_t id)
{
	printf("\tsubgraph cluster_%zu {\n\t\tlabel=\"", id);
	print_name(graph->name);
	puts("\";");
	for (size_t i = 0; i < graph->nr_nodes; i++) {
		const struct node *node = &graph->nodes[i];

		printf("\t\tg%zun%zu [label=\"", id, i);
		print_label(node, i);
		printf("\"%s];\n", node->kernel ? "" : ", style=rounded");
		for (size_t k = 0; k < json_array_size(node->after); k++) {
			long long from = json_integer_value(json_array_get(node->after, k));

			printf("\t\tg%zun%lld -> g%zun%zu%s;\n", id, from, id, i,
			       is_programmatic(node, from) ? " [style=dashed]" : "");
		}
	}
	puts("\t}");
}

void print_dot(const struct outline *outline)
{
	puts("digraph gmm {\n\tnode [shape=box];");
	for (size_t i = 0; i < outline->nr_graphs; i++)
		print_cluster(&outline->graphs[i], i);
	puts("}");
}
