/* SPDX-License-Identifier: MIT */
/* An open graph file. */
#ifndef GRAPH_LOADER_H
#define GRAPH_LOADER_H

#include "file/checkpoint.h"
#include "graph/decode.h"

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

	/* If its graphs are imported ones. */
	struct estate *estate;
	struct gmm_arena *arena; /* NULL if they use none */
};

/* The caller frees the bytes of the first, after a failure too; the loader those of the second. */
int loader_read(const struct loader *l, const char *name, struct contents *out);
int loader_image(struct loader *l, size_t index, struct contents *out);

#endif /* GRAPH_LOADER_H */
