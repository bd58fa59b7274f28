/* SPDX-License-Identifier: MIT */
#ifndef LIBGMM_GRAPH_FILE_H
#define LIBGMM_GRAPH_FILE_H

#include <libgmm/checkpoint.h>
#include <libgmm/graph.h>

#ifdef __cplusplus
extern "C" {
#endif

/*
 * A graph file has its graphs' nodes, their bindings' names and layouts but not their data,
 * and their kernels' images. It contains code, so trust it as you would a program.
 *
 * A file of imported graphs has their arena too: the address of each storage, and all
 * contents except those of weights, inputs, outputs and scratch.
 */

/**
 * struct gmm_graphs - the graphs of one file
 * @count: How many
 * @graphs: The graphs, all of one context
 * @names: A distinct name for each
 */
struct gmm_graphs {
	size_t count;
	struct gmm_graph *const *graphs;
	const char *const *names;
};

/**
 * enum gmm_graph_save_flags - how to save graphs
 * @GMM_GRAPH_SAVE_TEST: Launch each imported graph once, on its current inputs, and record
 *	the inputs and outputs as a self-test. Every binding must be bound to its slot.
 *	Outputs and scratch are overwritten; everything else is restored from a copy in host
 *	memory.
 */
enum gmm_graph_save_flags {
	GMM_GRAPH_SAVE_TEST = 1 << 0,
};

/**
 * enum gmm_graph_save_caveats - what a saved graph may lack
 * @GMM_GRAPH_SAVED_GLOBALS: The process has asked for the address of a variable in the
 *	image of one of its kernels. After a load the variable has its initial value.
 */
enum gmm_graph_save_caveats {
	GMM_GRAPH_SAVED_GLOBALS = 1 << 0,
};

/**
 * struct gmm_graph_save_opts - options of the calls that save graphs
 * @size: sizeof(struct gmm_graph_save_opts)
 * @flags: enum gmm_graph_save_flags
 * @reserved: Zero
 * @caveats: Receives enum gmm_graph_save_caveats if the save succeeds; may be NULL
 */
struct gmm_graph_save_opts {
	size_t size;
	uint32_t flags;
	uint32_t reserved;
	uint32_t *caveats;
};

/**
 * gmm_graphs_save() - write graphs to a file, with each image once
 * @graphs: At least one; either all gmm's own or all imported
 * @path: The file, replaced as by gmm_save()
 * @opts: Options, or NULL
 *
 * Imported graphs need libgmm_record.so in LD_PRELOAD. Wait for your own work on their arena first,
 * and queue none until this returns. Edge data and the attributes of nodes and functions are kept,
 * and a child graph is flattened.
 *
 * A kernel's image is unknown to that recorder if:
 *
 * - it was loaded with options that can change the code or bind symbols, unlike logs and timers;
 * - the CUDA runtime loaded it as relocatable device code (``nvcc -rdc``);
 * - it came from a pipe, or a file that changed during the load;
 * - its loader used RTLD_DEEPBIND, dlmopen() or RTLD_NEXT to reach the driver;
 * - the driver returned a version of the call that is newer than the recorder's toolkit.
 *
 * Return: 0 or a negative errno. If a node of an imported graph cannot be saved, the
 * message names it: -EXDEV for a pointer outside the arena or a host operand that no
 * binding covers, -ENOENT for an unknown image, -EOPNOTSUPP for its type.
 */
int gmm_graphs_save(const struct gmm_graphs *graphs, const char *path,
		    const struct gmm_graph_save_opts *opts);

/**
 * gmm_graph_save() - gmm_graphs_save() for one graph, under the name "main"
 * @graph: The graph
 * @path: The file
 * @opts: Options, or NULL
 *
 * Return: As gmm_graphs_save().
 */
int gmm_graph_save(struct gmm_graph *graph, const char *path,
		   const struct gmm_graph_save_opts *opts);

/**
 * enum gmm_graph_load_flags - how to load graphs
 * @GMM_GRAPH_LOAD_ANY_DEVICE: Accept a file from another backend or GPU architecture. Its
 *	kernels must still run on this one, and may round differently here. For imported
 *	graphs, accept another GPU model or driver.
 * @GMM_GRAPH_LOAD_TEST: Run the file's self-test, which needs the weights, and fail unless
 *	each output is bitwise equal to the recorded one.
 */
enum gmm_graph_load_flags {
	GMM_GRAPH_LOAD_ANY_DEVICE = 1 << 0,
	GMM_GRAPH_LOAD_TEST = 1 << 1,
};

/**
 * struct gmm_graph_load_opts - options of the calls that load graphs
 * @size: sizeof(struct gmm_graph_load_opts)
 * @name: The one graph to load; NULL for all
 * @area: The area for their scratch; NULL for a private area for each
 * @flags: enum gmm_graph_load_flags
 * @reserved: Zero
 * @weights: For imported graphs, a checkpoint that has each weight under the name of
 *	its binding. They are loaded into their slots, and bound.
 */
struct gmm_graph_load_opts {
	size_t size;
	const char *name;
	struct gmm_scratch_area *area;
	uint32_t flags;
	uint32_t reserved;
	const struct gmm_checkpoint *weights;
};

/**
 * gmm_graphs_load() - read a file's graphs
 * @gmm: The context. Host calls, and on the host backend all kernels, must have
 *	been registered under their names. A GPU's kernels come from the file.
 * @path: The file
 * @opts: Options, or NULL
 * @out: The graphs, to be released together with gmm_graphs_release(), and not
 *	with gmm_graph_destroy()
 *
 * gmm's own graphs come with nothing bound. Imported ones come with a new arena at the old
 * addresses, which is valid until the last of them is destroyed, and with their outputs and their
 * state on the device bound to their slots. Inputs, outputs and scratch in the arena are zeros. A
 * binding in host memory has a new address, and its contents are in the file only for the
 * self-test.
 *
 * Return: 0, -EXDEV if the file is for another device or driver, -EADDRNOTAVAIL if its
 * arena's addresses cannot be reserved, -EILSEQ if its self-test fails, -ENOENT if it, a
 * kernel or the named graph is missing, -EBADMSG if it is damaged, or another negative
 * errno.
 */
int gmm_graphs_load(struct gmm *gmm, const char *path, const struct gmm_graph_load_opts *opts,
		    struct gmm_graphs **out);

/**
 * gmm_graphs_release() - destroy the graphs that a load created, and their list
 * @graphs: From gmm_graphs_load(), or NULL. gmm_close() releases any that remain.
 */
void gmm_graphs_release(struct gmm_graphs *graphs);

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

/**
 * gmm_graphs_describe() - parse and check a graph file, and return its contents as JSON
 * @path: The file
 * @name: The one graph to describe; NULL for all
 * @out: The text, to be released with free(). It has the keys of ``gmm graph show --json``, except
 *	that a node's ``kernel`` and an operand's or a pointer's ``binding`` are indices into
 *	``kernels`` and ``bindings``. Later releases may add keys.
 *
 * This is the first step of gmm_graphs_load(), which refuses the same files with the same messages.
 * It takes both kinds of graph, needs no device and runs no code from the file. It does not read
 * the kernels' images, the arena's contents or the test, so a load may still find damage in those,
 * or values that the driver refuses.
 *
 * Return: 0, -ENOENT if the file or the named graph is missing, -EBADMSG if the file is damaged,
 * -EOPNOTSUPP if it needs a newer libgmm, or another negative errno.
 */
int gmm_graphs_describe(const char *path, const char *name, char **out);

#ifdef __cplusplus
}
#endif

#endif /* LIBGMM_GRAPH_FILE_H */
