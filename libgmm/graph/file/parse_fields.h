/* SPDX-License-Identifier: MIT */
/* What the parsers of the two kinds of graph file share. */
#ifndef GRAPH_FILE_PARSE_FIELDS_H
#define GRAPH_FILE_PARSE_FIELDS_H

#include "graph/file/parse.h"

static inline int fail_unpack(const json_error_t *error)
{
	return json_error_code(error) == json_error_out_of_memory ?
		       no_memory() :
		       fail(-EBADMSG, "%s", error->text);
}

#define unpack(json, ...)                                                                 \
	({                                                                                \
		json_error_t error_;                                                      \
                                                                                          \
		json_unpack_ex(json, &error_, 0, __VA_ARGS__) ? fail_unpack(&error_) : 0; \
	})

/* Calls @parse(@arg, item) for each item of the list at @key, and names the first that fails. */
#define parse_each(arg, json, key, what, parse)                                                    \
	({                                                                                         \
		json_t *list_ = json_object_get(json, key);                                        \
		int err_ = json_is_array(list_) ? 0 :                                              \
						  fail(-EBADMSG, "its \"" key "\" is not a list"); \
                                                                                                   \
		for (size_t i_ = 0; !err_ && i_ < json_array_size(list_); i_++) {                  \
			err_ = parse(arg, json_array_get(list_, i_));                              \
			if (err_)                                                                  \
				error_prefix(what " %zu", i_);                                     \
		}                                                                                  \
		err_;                                                                              \
	})

/* The state while one graph is parsed. */
struct graph_parser {
	const struct graph_file *file;
	struct parsed_graph *parsed;
	VEC(struct gmm_tensor) layouts;
	bool has_scratch[2]; /* by place */
};

/* Returns -EBADMSG unless @index is below @count. */
static inline int graph_parse_index(json_int_t index, size_t count, const char *what)
{
	return (uint64_t)index < count ? 0 : fail(-EBADMSG, "there is no %s %lld", what, index);
}

int graph_parse_dtype(const char *name, uint32_t *dtype);
int graph_parse_hex(const char *hex, void *bytes, size_t size, const char *what);
/* Parses the dependencies of node @index. The caller frees *@out, also on failure. */
int graph_parse_edges(const json_t *after, size_t index, size_t **out, size_t *count);
/* Parses a graph's layouts and bindings, and creates @p->parsed->graph. */
int graph_parse_bindings(struct graph_parser *p, json_t *json);
/* Appends a kernel to the file, with its name, its image, and room for the params of its signature. */
int graph_parse_new_kernel(struct graph_file *file, json_t *json, struct parsed_kernel **out);

/* The steps of each kind, for the table in parse.c. */
int graph_parse_captured_manifest(struct graph_file *file);
int graph_parse_captured(struct graph_parser *p, json_t *json);
int graph_parse_imported_manifest(struct graph_file *file);
int graph_parse_imported(struct graph_parser *p, json_t *json);

/* Returns -EBADMSG unless the range is inside one storage of the arena. */
int graph_parse_check_range(const struct graph_file *file, uint64_t address, uint64_t size);
/* Parses the steps and nodes of an imported graph, after its slots. */
int graph_parse_imported_nodes(const struct graph_parser *p, json_t *json);
/* Parses a list of attributes of a function or of a node. */
int graph_parse_attributes(json_t *json, attribute_vec *attributes);

#endif /* GRAPH_FILE_PARSE_FIELDS_H */
