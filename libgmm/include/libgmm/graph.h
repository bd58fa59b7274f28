/* SPDX-License-Identifier: MIT */
#ifndef LIBGMM_GRAPH_H
#define LIBGMM_GRAPH_H

#include <libgmm/capture.h>

#ifdef __cplusplus
extern "C" {
#endif

/*
 * A graph is a captured set of operations on named *bindings*. A binding holds an id, and a
 * graph never launches with a stale one. A binding does not keep its storage alive, unless
 * that is a result of the cast cache.
 */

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
 * Launches of one graph are serialised, even across streams. A launch's cost grows with the
 * bindings that it writes. Of those that it reads, only these count: results of the cast cache;
 * GMM_CHECKED memory, for which it calls the driver; GMM_MAPPED storage, whose file it checks; and
 * adoptions of another context's storage that is itself checked or tracked.
 *
 * Return: 0, or -ESTALE if a binding is stale, outdated or not bound yet. Nothing is then
 * queued, and gmm_last_error() describes the first few such bindings.
 */
int gmm_graph_launch(struct gmm_graph *graph, struct gmm_stream *stream);

/**
 * enum gmm_bind_flags - how to bind
 * @GMM_BIND_IGNORE_EXTRA: Skip names that the graph lacks, as when the list is a whole
 *	checkpoint.
 */
enum gmm_bind_flags {
	GMM_BIND_IGNORE_EXTRA = 1 << 0,
};

/**
 * enum gmm_bound - what gmm_graph_bind() has done with a tensor
 * @GMM_BOUND_NOT: Nothing, since the graph has no binding of its name.
 * @GMM_BOUND_IN_PLACE: The graph works on the tensor itself.
 * @GMM_BOUND_BY_COPY: Each launch copies it into an imported graph's slot, or out
 *	of that, or both. See <libgmm/import.h>.
 */
enum gmm_bound {
	GMM_BOUND_NOT = 0,
	GMM_BOUND_IN_PLACE = 1,
	GMM_BOUND_BY_COPY = 2,
};

/**
 * struct gmm_bind_opts - options of gmm_graph_bind()
 * @size: sizeof(struct gmm_bind_opts)
 * @flags: enum gmm_bind_flags
 * @reserved: Zero
 * @how: Receives an enum gmm_bound for each tensor; may be NULL
 */
struct gmm_bind_opts {
	size_t size;
	uint32_t flags;
	uint32_t reserved;
	uint32_t *how;
};

/**
 * gmm_graph_bind() - point bindings at other tensors, atomically
 * @graph: The graph
 * @tensors: Tensors named after the bindings, with their dtype, shape and
 *	strides. No binding that the graph writes may overlap another.
 * @opts: Options, or NULL
 *
 * Launches already queued keep the old tensors. The time is proportional to the graph's size, so
 * bind many tensors in one call. On CUDA the executable graph is updated in place. It is
 * instantiated again if the driver rejects that, as when a copy changes between host and device
 * memory.
 *
 * Return: 0 or a negative errno.
 */
int gmm_graph_bind(struct gmm_graph *graph, const struct gmm_list *tensors,
		   const struct gmm_bind_opts *opts);

/**
 * struct gmm_binding - one binding of a graph
 * @size: sizeof(struct gmm_binding), set by the caller
 * @name: Its name, which lives as long as the graph
 * @tensor: What it is bound to. The id may be stale, and is 0 until it is bound.
 * @access: enum gmm_access: whether the graph writes it
 * @role: enum gmm_role, and never GMM_ROLE_AUTO
 * @place: enum gmm_place: where it was at the capture
 * @reserved: Zero
 * @slot: In an imported graph, the tensor at the captured address; else its id is 0
 */
struct gmm_binding {
	size_t size;
	const char *name;
	struct gmm_tensor tensor;
	uint32_t access;
	uint32_t role;
	uint32_t place;
	uint32_t reserved;
	struct gmm_tensor slot;
};

/**
 * gmm_graph_binding() - describe a binding
 * @graph: The graph
 * @index: From 0, in the order given to gmm_capture_end(); scratch comes last
 * @binding: Receives the result
 *
 * Return: 0, or -ENOENT past the last.
 */
int gmm_graph_binding(struct gmm_graph *graph, size_t index, struct gmm_binding *binding);

/**
 * struct gmm_graph_info - a graph's sizes and statistics
 * @size: sizeof(struct gmm_graph_info), set by the caller
 * @nodes: Its operations
 * @edges: The waits between them
 * @bindings: How many, including scratch bindings
 * @scratch_bytes: The planned size of its scratch, host and device together
 * @scratch_peak: The peak of live scratch bytes, in the recorded order
 * @launches: Launches that were queued
 * @instantiations: How often the driver has instantiated it
 * @updates: How often the executable graph was updated in place instead
 */
struct gmm_graph_info {
	size_t size;
	uint64_t nodes;
	uint64_t edges;
	uint64_t bindings;
	uint64_t scratch_bytes;
	uint64_t scratch_peak;
	uint64_t launches;
	uint64_t instantiations;
	uint64_t updates;
};

/**
 * gmm_graph_query() - describe a graph
 * @graph: The graph
 * @info: Receives the result
 *
 * Return: 0 or a negative errno.
 */
int gmm_graph_query(struct gmm_graph *graph, struct gmm_graph_info *info);

/**
 * struct gmm_output - what one launch wrote to one binding; a plain value
 * @tensor: The tensor that was written
 * @version: Its storage's content version after that launch
 */
struct gmm_output {
	struct gmm_tensor tensor;
	uint64_t version;
};

/**
 * gmm_graph_output() - get what the latest launch writes to a binding
 * @graph: The graph
 * @name: A binding that it writes
 * @out: Receives the result
 *
 * Return: 0, -ENOENT, or -EINVAL if no launch has written it since it was bound.
 */
int gmm_graph_output(struct gmm_graph *graph, const char *name, struct gmm_output *out);

/**
 * gmm_output_check() - check that an output has not been overwritten
 * @gmm: The context
 * @output: From gmm_graph_output()
 *
 * Return: 0, or -ESTALE if its id is stale, or a later launch or any other write to its
 * storage has been queued.
 */
int gmm_output_check(struct gmm *gmm, const struct gmm_output *output);

/**
 * enum gmm_fate - why a binding cannot be used
 * @GMM_FATE_UNBOUND: It has never been bound.
 * @GMM_FATE_FREED: It was freed with gmm_free().
 * @GMM_FATE_UNMAPPED: Its host memory was unmapped.
 * @GMM_FATE_REPLACED: Its pages were discarded or replaced.
 * @GMM_FATE_DISTURBED: A strict adoption saw an event that may have changed its pages.
 * @GMM_FATE_RELEASED: Its device memory was freed or remapped by its owner.
 * @GMM_FATE_ORPHANED: The storage that it was adopted in was freed.
 * @GMM_FATE_OUTDATED: It is a result of the cast cache, whose source has been written.
 * @GMM_FATE_MODIFIED: It maps a file, which has been written to.
 */
enum gmm_fate {
	GMM_FATE_UNBOUND = 0,
	GMM_FATE_FREED = 1,
	GMM_FATE_UNMAPPED = 2,
	GMM_FATE_REPLACED = 3,
	GMM_FATE_DISTURBED = 4,
	GMM_FATE_RELEASED = 5,
	GMM_FATE_ORPHANED = 6,
	GMM_FATE_OUTDATED = 7,
	GMM_FATE_MODIFIED = 8,
};

/**
 * struct gmm_casualty - a binding that prevents a graph from launching
 * @size: sizeof(struct gmm_casualty)
 * @name: The binding; or the node of an imported graph that points at the storage
 * @text: All of this as a sentence, safe to print
 * @label: Its storage's label, or NULL
 * @origin: Its storage's origin, or NULL
 * @old_id: The id that it holds
 * @old_address: The address that its tensor had
 * @new_id: The storage that holds that address now, or 0
 * @new_address: Where that storage starts, or NULL
 * @fate: enum gmm_fate
 * @reserved: Zero
 */
struct gmm_casualty {
	size_t size;
	const char *name;
	const char *text;
	const char *label;
	const char *origin;
	gmm_id old_id;
	void *old_address;
	gmm_id new_id;
	void *new_address;
	uint32_t fate;
	uint32_t reserved;
};

/**
 * typedef gmm_casualty_fn - receives one binding that prevents a launch
 * @arg: The caller's argument
 * @casualty: The binding; it and all that it points to are valid until this returns
 *
 * The callback must not call any function on the graph.
 */
typedef void (*gmm_casualty_fn)(void *arg, const struct gmm_casualty *casualty);

/**
 * gmm_graph_check() - report every binding that is stale, outdated or not bound
 * @graph: The graph
 * @fn: Called for each, in their order; may be NULL
 * @arg: Passed to it
 *
 * Return: 0 if there is none, or else as gmm_graph_launch().
 */
int gmm_graph_check(struct gmm_graph *graph, gmm_casualty_fn fn, void *arg);

#ifdef __cplusplus
}
#endif

#endif /* LIBGMM_GRAPH_H */
