/* SPDX-License-Identifier: MIT */
/* The parts that every graph file is written from. */
#ifndef GRAPH_FILE_ENCODE_H
#define GRAPH_FILE_ENCODE_H

#include "json/jansson.h"
#include "graph/file/format.h"

/* These builders take their arguments over, give NULL once memory has run out, and pass one on. */
json_t *with_item(json_t *array, json_t *value);
json_t *with_key(json_t *object, const char *key, json_t *value);
json_t *hex_json(const void *bytes, size_t size);

/* A graph's distinct layouts, and their indices by their text. */
struct layouts {
	json_t *array, *indices;
};

json_t *layout_index(struct layouts *layouts, const struct gmm_tensor *tensor);
json_t *bindings_json(struct gmm_graph *graph, struct layouts *layouts);
/* Takes @layouts over too. */
json_t *graph_json(const struct gmm_graph *graph, struct layouts *layouts, json_t *bindings,
		   json_t *nodes);
json_t *manifest_json(const struct gmm_graphs *graphs, json_t *kernels);

/* One of the file's tensors: some bytes of the library's, or else part of a storage. */
struct blob {
	char name[BLOB_NAME_MAX];
	const char *bytes;
	char *text; /* @bytes, if they are to be freed */
	gmm_id id;
	uint64_t offset;
	int64_t size;
};

typedef VEC(struct blob) blob_vec;

/* The first takes @blob's text over and the second @json, also when they fail. */
int blobs_add(blob_vec *blobs, struct blob blob, const char *name);
int blobs_add_json(blob_vec *blobs, json_t *json, const char *name);
int blobs_write(struct gmm *gmm, const blob_vec *blobs, const char *kind, const char *path);
void blobs_release(blob_vec *blobs);

#endif /* GRAPH_FILE_ENCODE_H */
