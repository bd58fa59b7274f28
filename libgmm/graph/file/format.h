/* SPDX-License-Identifier: MIT */
/*
 * The names and limits in graph files of both kinds. Documentation/formats.rst describes them.
 *
 * Dtypes, operations and roles are stored by name, and gmm's own kernels are not stored at all. Of
 * gmm's formats, only the shared cache and the counter page, which never leave their machine,
 * contain binary structs.
 */
#ifndef GRAPH_FILE_FORMAT_H
#define GRAPH_FILE_FORMAT_H

#include <stdarg.h>
#include <stdio.h>

#include "graph/import/import.h"
#include "json/jansson.h"

#define KIND_KEY "gmm.kind"
#define KIND_CAPTURED "graph"
#define KIND_IMPORTED "cuda-graph"

/* A graph file is a safetensors file, whose tensors are called blobs here. */
#define MANIFEST_NAME "manifest"
#define GRAPH_NAME "graph.%zu"
#define IMAGE_NAME "image.%zu"
#define ARGS_NAME "args.%zu"
#define MEMORY_NAME "memory.%zu"
#define TEST_NAME "test.%zu.%zu" /* a graph and one of its bindings */
#define BLOB_NAME_MAX 48

#define blob_name(...) format_blob_name((char[BLOB_NAME_MAX]){}, __VA_ARGS__)

static inline __printf(2, 3) const char *format_blob_name(char *buf, const char *format, ...)
{
	va_list list;

	va_start(list, format);
	vsnprintf(buf, BLOB_NAME_MAX, format, list);
	va_end(list);
	return buf;
}

static inline const char *place_name(enum gmm_place place)
{
	return place == GMM_HOST ? "host" : "device";
}

static inline const char *foreign_op_name(enum foreign_kind kind)
{
	static const char *const names[] = {
		[FOREIGN_EMPTY] = "cuda.empty",
		[FOREIGN_KERNEL] = "cuda.kernel",
		[FOREIGN_COPY] = "cuda.copy",
		[FOREIGN_MEMSET] = "cuda.memset",
	};

	return names[kind];
}

/* Whether the graph reads data there that is not in the file, so that a load leaves it unbound. */
static inline bool is_external(const struct binding *binding)
{
	if (binding->role == GMM_ROLE_STATE)
		return binding->place == GMM_HOST;
	return binding->role != GMM_ROLE_OUTPUT;
}

/* Returns @err if the text of the manifest or of a graph is too long. */
int graph_file_check_size(const char *name, uint64_t size, int err);
/* Returns @err if the manifest or a graph has too many graphs, bindings, nodes or edges. */
int graph_file_check_counts(const char *name, const json_t *json, int err);

#endif /* GRAPH_FILE_FORMAT_H */
