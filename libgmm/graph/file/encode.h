/* SPDX-License-Identifier: MIT */
/*
 * Builds the JSON and the blobs of graph files. A function that returns JSON returns NULL when
 * out of memory, and also when a JSON argument is NULL. It takes ownership of its JSON arguments.
 */
#ifndef GRAPH_FILE_ENCODE_H
#define GRAPH_FILE_ENCODE_H

#include "graph/file/format.h"

static inline json_t *with_item(json_t *array, json_t *value)
{
	if (!json_array_append_new(array, value))
		return array;
	json_decref(array);
	return NULL;
}

static inline json_t *with_key(json_t *object, const char *key, json_t *value)
{
	if (!json_object_set_new(object, key, value))
		return object;
	json_decref(object);
	return NULL;
}

/* A graph's distinct layouts, and a map from the text of each to its index. */
struct layout_table {
	json_t *array, *indices;
};

json_t *encode_hex(const void *bytes, size_t size);
/* Adds the keys "dtype", "shape" and "strides" to @json. */
json_t *encode_layout_keys(json_t *json, const struct gmm_tensor *tensor);
/* Adds the keys "grid" and "block" to @json. */
json_t *encode_launch_keys(json_t *json, const struct foreign_node *node);
/* Returns an object with the binding's name, role and place. */
json_t *encode_binding(const struct binding *binding);
/* Returns the index of the tensor's layout, which is added to the table if it is new. */
json_t *encode_layout(struct layout_table *layouts, const struct gmm_tensor *tensor);
json_t *encode_bindings(struct gmm_graph *graph, struct layout_table *layouts);
/* Also takes ownership of the JSON in @layouts. */
json_t *encode_graph(const struct gmm_graph *graph, struct layout_table *layouts, json_t *bindings,
		     json_t *nodes);
json_t *encode_manifest(const struct gmm_graphs *graphs, json_t *kernels);

/* A blob to be written: either bytes in the library's memory, or a range of a storage. */
struct blob {
	char name[BLOB_NAME_MAX];
	const char *bytes;
	char *text; /* @bytes, if they are to be freed */
	gmm_id id;
	uint64_t offset;
	int64_t size;
};

typedef VEC(struct blob) blob_vec;

/* Takes ownership of @blob's text, also on failure. */
int encode_add_blob(blob_vec *blobs, struct blob blob, const char *name);
/* Takes ownership of @json, also on failure. */
int encode_add_json(blob_vec *blobs, json_t *json, const char *name);
/*
 * Launches each graph and adds its test to @blobs, which must contain only the arena's snapshot.
 * Moves that snapshot to host memory, and adds each storage that it allocates to @temporaries.
 */
int encode_selftest(const struct gmm_graphs *graphs, blob_vec *blobs, id_vec *temporaries);
int encode_write_blobs(struct gmm *gmm, const blob_vec *blobs, const char *kind, const char *path);
void encode_release_blobs(blob_vec *blobs);

/* Describes the graphs' arena, which may be NULL, and adds a blob for each range that is saved. */
int graph_snapshot_arena(const struct gmm_graphs *graphs, struct gmm_arena *arena, blob_vec *blobs,
			 json_t **out);
int graph_save_captured(const struct gmm_graphs *graphs, const char *path, uint32_t flags);
int graph_save_imported(const struct gmm_graphs *graphs, const char *path, uint32_t flags,
			uint32_t *caveats);

#endif /* GRAPH_FILE_ENCODE_H */
