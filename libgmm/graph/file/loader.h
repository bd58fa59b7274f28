/* SPDX-License-Identifier: MIT */
/* Builds graphs in a context from a parsed graph file. */
#ifndef GRAPH_FILE_LOADER_H
#define GRAPH_FILE_LOADER_H

#include "graph/file/parse.h"

#define ANY_DEVICE_ADVICE \
	"capture it again here, or load it with the flag GMM_GRAPH_LOAD_ANY_DEVICE"

struct graph_loader {
	struct gmm *gmm;
	struct gmm_graph_load_opts opts;
	struct graph_file file;
	uint64_t charged[2], limit[2]; /* by place; the limit is 0 until it is needed */
	/* By the index of the blob's entry. Each is filled at its first use. */
	struct image **images;

	/* For captured graphs. */
	struct gmm_kernel **kernels; /* by index in the file; each is filled at its first use */

	/* For imported graphs. */
	struct loaded_storages *storages;
	struct gmm_arena *arena; /* NULL if they use none */
};

/* What differs between the kinds of graph file. */
struct loader_ops {
	/* Checks the manifest against the device and the options, before any graph is parsed. */
	int (*check)(const struct graph_loader *l);
	/* Creates what the graphs share. */
	int (*begin)(struct graph_loader *l);
	/* Builds one graph, and may empty @parsed. The caller destroys *@out, also on failure. */
	int (*build)(struct graph_loader *l, struct parsed_graph *parsed, struct gmm_graph **out);
	/* Runs after all graphs are built. Optional. */
	int (*finish)(struct graph_loader *l, const struct gmm_graphs *graphs);
};

extern const struct loader_ops loader_captured_ops, loader_imported_ops;

/* Accounts for memory that the file asks for. Returns -ENOMEM if the total cannot fit. */
int loader_charge(struct graph_loader *l, enum gmm_place place, uint64_t bytes);
/* Loads a kernel's image into the context. */
int loader_image(struct graph_loader *l, const struct parsed_kernel *kernel, struct image **out);

/* Creates the file's arena and its storages. */
int loader_restore_arena(struct graph_loader *l);
/* Fills the arena with the file's contents and zeroes. */
int loader_restore_contents(const struct graph_loader *l, struct gmm_stream *stream);
/* Queues a fill of device memory with zeroes. */
int loader_fill_zeroes(struct gmm_stream *stream, const struct gmm_tensor *bytes);
/* Sets the id and the offset of @tensor from its address in the restored arena. */
int loader_locate(const struct graph_loader *l, uint64_t addr, struct gmm_tensor *tensor);
/* Runs the test of the file's graph @index. Returns -EILSEQ if an output differs. */
int loader_run_selftest(const struct graph_loader *l, struct gmm_graph *graph, size_t index,
			struct gmm_stream *stream);

#endif /* GRAPH_FILE_LOADER_H */
