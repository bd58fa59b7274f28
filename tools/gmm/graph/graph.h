/* SPDX-License-Identifier: MIT */
/* What the commands of gmm graph share. */
#ifndef GMM_GRAPH_H
#define GMM_GRAPH_H

#include "cli.h"

/* These read the JSON of gmm_graphs_describe(), whose keys and types the library guarantees. */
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

/* layout.c: a layout is a dtype, shape and strides. These take one that the library has checked. */

/* Returns the number of bytes from its first element to the end of its last. */
int64_t layout_span(const struct gmm_tensor *layout);
bool layout_is_dense(const struct gmm_tensor *layout);

/* Formats it as in "F32 [2, 3]", with the strides unless it is dense. */
#define LAYOUT_TEXT_MAX (32 + 2 * GMM_MAX_DIMS * sizeof("9223372036854775807, "))
const char *layout_text(const struct gmm_tensor *layout, char buf[LAYOUT_TEXT_MAX]);
#define text_of(layout) layout_text(layout, (char[LAYOUT_TEXT_MAX]){})
/* Reads the keys "dtype", "shape" and "strides" of a description into @out, and returns that. */
struct gmm_tensor *layout_from_json(const json_t *json, struct gmm_tensor *out);
#define text_of_json(json) text_of(layout_from_json(json, &(struct gmm_tensor){}))

/*
 * Scatters row-major elements of whole bytes over layout_span() bytes at @dst. Returns false if
 * elements that differ have the same address.
 */
bool layout_scatter(const struct gmm_tensor *layout, char *dst, const char *src);

/* replay.c and replay_bind.c */

/* gmm_close() releases the stream, the graph and all storage. */
struct replay {
	const struct args *args;
	struct gmm *gmm;
	struct gmm_stream *stream;
	struct gmm_graph *graph;
	struct gmm_checkpoint **checkpoints; /* ends with NULL */
	bool imported, has_test, tested;
	size_t loaded, zeroed, kept; /* bindings */
};

/* Returns the last checkpoint that has this tensor, or NULL. */
const struct gmm_checkpoint *replay_source(const struct replay *replay, const char *name);

/*
 * Binds every binding, to its slot if the graph is imported. Each gets a checkpoint's data, or else
 * the state in the file, or else zeros. Returns the exit status.
 */
int replay_bind(struct replay *replay);

#endif /* GMM_GRAPH_H */
