/* SPDX-License-Identifier: MIT */
/* Reads the JSON of a graph file. Every node goes through the checks that a caller's operation does. */
#ifndef GRAPH_FILE_DECODE_H
#define GRAPH_FILE_DECODE_H

#include "json/jansson.h"
#include "graph/file/format.h"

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

/* Calls @decode(@decoder, item) for each item of @array, and names the first that fails. */
#define decode_each(decoder, array, what, decode)                                  \
	({                                                                         \
		json_t *array_ = (array);                                          \
		int ret_ = 0;                                                      \
                                                                                   \
		for (size_t i_ = 0; !ret_ && i_ < json_array_size(array_); i_++) { \
			ret_ = decode(decoder, json_array_get(array_, i_));        \
			if (ret_)                                                  \
				ret_ = fail_in(ret_, "%s %zu", what, i_);          \
		}                                                                  \
		ret_;                                                              \
	})

int decode_dtype(const char *name, uint32_t *dtype);
int decode_hex(const char *hex, void *bytes, size_t size);
/* Those of node @index. The caller frees *@out, after a failure too. */
int decode_edges(const json_t *after, size_t index, size_t **out, size_t *count);

typedef VEC(struct gmm_tensor) layout_vec;

/* What a file says of a binding. */
struct declared {
	const char *name;
	struct gmm_tensor tensor;
	uint32_t role;
	enum gmm_place place;
};

/* The first checks that a graph has its bindings and nodes too. */
int decode_layouts(json_t *graph, layout_vec *layouts);
int decode_binding(json_t *json, const layout_vec *layouts, struct declared *out);

typedef int (*find_kernel_fn)(void *arg, uint64_t index, struct gmm_kernel **out);

/* Leaves graph_finish() to the caller, who destroys *@out after a failure too. */
int decode_graph(struct gmm *gmm, json_t *json, find_kernel_fn find_kernel, void *arg,
		 struct gmm_graph **out);

#endif /* GRAPH_FILE_DECODE_H */
