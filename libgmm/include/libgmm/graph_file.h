/* SPDX-License-Identifier: MIT */
#ifndef LIBGMM_GRAPH_FILE_H
#define LIBGMM_GRAPH_FILE_H

#include <libgmm/graph.h>

#ifdef __cplusplus
extern "C" {
#endif

/*
 * A graph file has its graphs' nodes, their bindings' names and layouts but not
 * their data, and their kernels' images. It holds code: trust it as a program.
 */

/**
 * struct gmm_graphs - the graphs of one file
 * @count: How many
 * @graphs: They, all of one context
 * @names: A distinct name for each
 */
struct gmm_graphs {
	size_t count;
	struct gmm_graph *const *graphs;
	const char *const *names;
};

/**
 * gmm_graphs_save() - write graphs to a file, with each image once
 * @graphs: At least one
 * @path: The file, replaced as by gmm_save()
 *
 * Return: 0 or a negative errno.
 */
int gmm_graphs_save(const struct gmm_graphs *graphs, const char *path);

/**
 * gmm_graph_save() - gmm_graphs_save() for one graph, under the name "main"
 * @graph: The graph
 * @path: The file
 *
 * Return: 0 or a negative errno.
 */
int gmm_graph_save(struct gmm_graph *graph, const char *path);

/**
 * enum gmm_graph_load_flags - how to load graphs
 * @GMM_GRAPH_ANY_DEVICE: Accept a file from another backend or GPU architecture.
 *	Its kernels must still suit this one, and may round differently here.
 */
enum gmm_graph_load_flags {
	GMM_GRAPH_ANY_DEVICE = 1 << 0,
};

/**
 * struct gmm_graph_load_opts - options of the calls that load graphs
 * @size: sizeof(struct gmm_graph_load_opts)
 * @name: The one graph to load; NULL for all
 * @area: Where their scratch is to lie; NULL for an area for each
 * @flags: enum gmm_graph_load_flags
 * @reserved: Zero
 */
struct gmm_graph_load_opts {
	size_t size;
	const char *name;
	struct gmm_scratch_area *area;
	uint32_t flags;
	uint32_t reserved;
};

/**
 * gmm_graphs_load() - read a file's graphs, with nothing bound
 * @gmm: The context. Host calls, and on the host backend all kernels, must have
 *	been registered under their names. A GPU's kernels come from the file.
 * @path: The file
 * @opts: Options, or NULL
 * @out: The graphs, to be released with gmm_graphs_unload()
 *
 * Return: 0, -EXDEV if the file is for another device, -ENOENT if it, a kernel or
 * the named graph is missing, -EBADMSG if it is damaged, or another negative errno.
 */
int gmm_graphs_load(struct gmm *gmm, const char *path, const struct gmm_graph_load_opts *opts,
		    struct gmm_graphs **out);

/**
 * gmm_graphs_unload() - destroy the graphs that a load made, and their list
 * @graphs: The list, or NULL. gmm_close() releases those that are left.
 */
void gmm_graphs_unload(struct gmm_graphs *graphs);

/**
 * gmm_graph_load() - gmm_graphs_load() for one graph
 * @gmm: The context
 * @path: The file
 * @opts: Options, or NULL. They must name a graph if the file has several.
 * @out: The graph, to be released with gmm_graph_destroy()
 *
 * Return: As gmm_graphs_load().
 */
int gmm_graph_load(struct gmm *gmm, const char *path, const struct gmm_graph_load_opts *opts,
		   struct gmm_graph **out);

#ifdef __cplusplus
}
#endif

#endif /* LIBGMM_GRAPH_FILE_H */
