/* SPDX-License-Identifier: MIT */
#ifndef LIBGMM_GRAPH_H
#define LIBGMM_GRAPH_H

#include <libgmm/stream.h>

#ifdef __cplusplus
extern "C" {
#endif

/*
 * A graph is a recorded sequence of operations on named *bindings*. A binding
 * holds an id, and a graph never launches with a dead one. It does not keep
 * the storage alive, unless that is a result of the cast cache.
 */
struct gmm_graph;

/**
 * gmm_capture_begin() - record a stream's operations instead of running them
 * @stream: The stream
 *
 * Return: 0, or -EBUSY if it is capturing already.
 */
int gmm_capture_begin(struct gmm_stream *stream);

/**
 * gmm_capture_end() - make a graph of what was recorded
 * @stream: The stream, which stops capturing even if the call fails
 * @bindings: Named tensors that do not overlap. Each tensor that an operation
 *	used must lie inside one of them, or be the result of a gmm_cast_cached()
 *	in this capture. Each of those gets a *scratch* binding, "gmm.scratch.N".
 * @out: The graph, bound to those tensors
 *
 * Return: 0 or a negative errno. If any operation was refused during the
 * capture, the graph would lack it, so that error is returned here again.
 */
int gmm_capture_end(struct gmm_stream *stream, const struct gmm_list *bindings,
		    struct gmm_graph **out);

/**
 * gmm_graph_destroy() - release a graph; launches already queued still run
 * @graph: The graph, or NULL. No other call on it may be in progress.
 */
void gmm_graph_destroy(struct gmm_graph *graph);

/**
 * gmm_graph_launch() - queue a graph's operations
 * @graph: The graph
 * @stream: A stream of the same context
 *
 * Return: 0, or -ESTALE if a binding is dead or not bound yet. Nothing is then
 * queued, and gmm_last_error() names the bindings and says what became of them.
 */
int gmm_graph_launch(struct gmm_graph *graph, struct gmm_stream *stream);

/**
 * enum gmm_bind_flags - how to bind
 * @GMM_BIND_IGNORE_EXTRA: Pass over names that the graph lacks, as when the
 *	list is a whole checkpoint.
 */
enum gmm_bind_flags {
	GMM_BIND_IGNORE_EXTRA = 1 << 0,
};

/**
 * gmm_graph_bind() - point bindings at other tensors, all of them or none
 * @graph: The graph
 * @tensors: Tensors named after the bindings, with their dtype, shape and
 *	strides. No binding that the graph writes may overlap another.
 * @flags: enum gmm_bind_flags
 *
 * Launches already queued keep the old tensors.
 *
 * Return: 0 or a negative errno.
 */
int gmm_graph_bind(struct gmm_graph *graph, const struct gmm_list *tensors, uint32_t flags);

/**
 * struct gmm_binding - one binding of a graph
 * @size: sizeof(struct gmm_binding), set by the caller
 * @name: Its name, which lasts as long as the graph
 * @tensor: What it is bound to. The id may be dead, and is 0 until it is bound.
 * @access: enum gmm_access: whether the graph writes it
 * @reserved: Zero
 */
struct gmm_binding {
	size_t size;
	const char *name;
	struct gmm_tensor tensor;
	uint32_t access;
	uint32_t reserved;
};

/**
 * gmm_graph_binding() - describe a binding
 * @graph: The graph
 * @index: From 0, in the order given to gmm_capture_end(); scratch comes last
 * @binding: Filled in
 *
 * Return: 0, or -ENOENT past the last.
 */
int gmm_graph_binding(struct gmm_graph *graph, size_t index, struct gmm_binding *binding);

/**
 * gmm_graph_save() - write a graph and its kernels' images to a file
 * @graph: The graph. Its bindings' names and layouts are saved, not their data.
 * @path: The file, replaced as by gmm_save()
 *
 * Return: 0 or a negative errno.
 */
int gmm_graph_save(struct gmm_graph *graph, const char *path);

/**
 * gmm_graph_load() - read a graph, with only its scratch bound
 * @gmm: The context. On the host backend, the graph's kernels must have been
 *	registered under their names; on CUDA they come from the file.
 * @path: The file. It holds code: trust it as you would a program.
 * @out: The graph
 *
 * Return: 0, -ENOENT if a kernel is missing, or another negative errno.
 */
int gmm_graph_load(struct gmm *gmm, const char *path, struct gmm_graph **out);

#ifdef __cplusplus
}
#endif

#endif /* LIBGMM_GRAPH_H */
