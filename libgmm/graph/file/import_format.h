/* SPDX-License-Identifier: MIT */
/* Files of imported graphs. Documentation/formats.rst describes them. */
#ifndef GRAPH_FILE_IMPORT_FORMAT_H
#define GRAPH_FILE_IMPORT_FORMAT_H

#include "graph/file/encode.h"
#include "graph/import/import.h"
#include "graph/file/loader.h"

#define KIND_IMPORTED "cuda-graph"
#define ARGS_NAME "args.%zu"
#define MEMORY_NAME "memory.%zu"
#define TEST_NAME "test.%zu.%zu" /* a graph and one of its bindings */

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

/* Whether a load leaves it unbound, since the file has nothing of what the graph reads there. */
static inline bool is_external(const struct binding *binding)
{
	if (binding->role == GMM_ROLE_STATE)
		return binding->place == GMM_HOST;
	return binding->role != GMM_ROLE_OUTPUT;
}

/* save.c */
int save_imported(const struct gmm_graphs *graphs, const char *path, uint32_t flags,
		  uint32_t *caveats);

/* snapshot.c: describes the graphs' arena, which may be NULL, and adds a blob for each content. */
int snapshot_make(const struct gmm_graphs *graphs, struct gmm_arena *arena, blob_vec *blobs,
		  json_t **out);

/* restore.c. The first makes the arena and its storage, and the second fills that. */
int restore_arena(struct loader *l);
int restore_contents(const struct loader *l, struct gmm_stream *stream);
/* Gives @tensor, whose layout is set, its place in the arena. */
int restore_locate(const struct loader *l, uint64_t addr, struct gmm_tensor *tensor);
/* Of bytes in either place, in the order of @stream. */
int queue_zeroes(struct gmm_stream *stream, const struct gmm_tensor *bytes);

/* load.c. After a failure the caller destroys *@out, as with decode_graph(). */
int load_imported_begin(struct loader *l);
int load_imported_graph(struct loader *l, json_t *json, size_t index, struct gmm_graph **out);
/* @indices says where in the file each graph is. */
int load_imported_finish(struct loader *l, const struct gmm_graphs *graphs, const size_t *indices);

/* nodes.c, for the file's graph @index */
int decode_nodes(struct loader *l, json_t *graph, size_t index, const struct gmm_list *slots,
		 struct foreign *foreign);

/*
 * test.c. @blobs holds the snapshot alone, which the first moves to host storage; it
 * adds that and all other storage that it makes to @temporaries.
 */
int test_record(const struct gmm_graphs *graphs, blob_vec *blobs, id_vec *temporaries);
int test_run(const struct loader *l, struct gmm_graph *graph, size_t index,
	     struct gmm_stream *stream);

#endif /* GRAPH_FILE_IMPORT_FORMAT_H */
