/* SPDX-License-Identifier: MIT */
/* Reads the JSON of gmm_graphs_describe(), whose keys and types the library guarantees. */
#ifndef GMM_GRAPH_DESCRIPTION_H
#define GMM_GRAPH_DESCRIPTION_H

#include <stdlib.h>

#include "cli.h"

#define string_at(json, key) json_string_value(json_object_get(json, key))
#define number_at(json, key) json_integer_value(json_object_get(json, key))
#define flag_at(json, key) json_is_true(json_object_get(json, key))
#define count_at(json, key) json_array_size(json_object_get(json, key))
#define item_at(json, key, index) json_array_get(json_object_get(json, key), index)

/* Describes the graphs that the command line names. On failure, reports it and returns NULL. */
static inline json_t *describe_graphs(const struct args *args)
{
	json_t *file;
	char *text;

	if (gmm_graphs_describe(args->operands[0], args->graph, &text)) {
		report_failure();
		return NULL;
	}
	file = json_loads(text, 0, NULL);
	free(text);
	if (!file)
		out_of_memory();
	return file;
}

/* Returns a captured node's operands, or an imported node's pointers. */
static inline json_t *operands_of(const json_t *node)
{
	return json_object_get(node, "operands") ?: json_object_get(node, "pointers");
}

static inline const char *operand_use(const json_t *operand)
{
	return string_at(operand, "use") ?: flag_at(operand, "write") ? "writes" : "reads";
}

static inline bool is_programmatic(const json_t *node, const json_t *edge)
{
	for (size_t i = 0; i < count_at(node, "programmatic"); i++)
		if (json_equal(item_at(node, "programmatic", i), edge))
			return true;
	return false;
}

/* Takes a description in which bindings and kernels are referred to by name. */
void print_dot(const json_t *file);

#endif /* GMM_GRAPH_DESCRIPTION_H */
