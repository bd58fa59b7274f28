/* SPDX-License-Identifier: MIT */
/* An open graph file. */
#ifndef GRAPH_FILE_LOADER_H
#define GRAPH_FILE_LOADER_H

#include "checkpoint/checkpoint.h"
#include "graph/file/decode.h"

struct contents {
	char *bytes;
	size_t size;
};

struct loader {
	struct gmm *gmm;
	struct gmm_graph_load_opts opts;
	bool only_one;
	struct loaded *loaded;
	struct gmm_checkpoint *file;
	json_t *manifest, *kernel_defs;
	/* These are filled at their first use. */
	struct gmm_kernel **kernels;
	struct contents *images; /* by the index of their entry */
	uint64_t claimed[2], room[2]; /* by place; the room is 0 until it is needed */

	/* If its graphs are imported ones. */
	struct estate *estate;
	struct image **modules; /* like @images, which these replace */
	struct gmm_arena *arena; /* NULL if they use none */
};

/* The caller frees the bytes, after a failure too. */
int loader_read(const struct loader *l, const char *name, struct contents *out);
/* Comes before memory is taken on the file's word, and fails if all of that cannot fit. */
int loader_claim(struct loader *l, enum gmm_place place, uint64_t bytes);
/* Gives the context one of the file's images. */
int loader_module(struct loader *l, size_t index, struct image **out);

#endif /* GRAPH_FILE_LOADER_H */
