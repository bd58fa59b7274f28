/* SPDX-License-Identifier: MIT */
#ifndef LIBGMM_CAPTURE_H
#define LIBGMM_CAPTURE_H

#include <libgmm/stream.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The result of a capture; see <libgmm/graph.h>. */
struct gmm_graph;

/*
 * The memory for graphs' scratch tensors. Graphs that share an area use the same bytes, so
 * gmm serialises their launches, even across streams.
 */
struct gmm_scratch_area;

/**
 * gmm_capture_begin() - record a stream's operations instead of running them
 * @stream: The stream
 *
 * Another stream joins the capture by calling gmm_stream_wait() on an event that was recorded in
 * the capture, and such waits become the graph's edges. It need not be joined back: a launch
 * completes when all of its nodes have. On CUDA, nodes without an edge between them may run at
 * once. The host backend runs them in their order.
 *
 * Work that the caller queues on the CUstream of a capturing stream does not run, and makes
 * gmm_capture_end() fail with an error that names it. Drivers before 12.3 do not report a kernel's
 * name. gmm detects it by capturing that stream with CUDA, so do not synchronise the CUDA context
 * meanwhile. For such work, see <libgmm/import.h>.
 *
 * Return: 0, -EBUSY if it is capturing already, -EOPNOTSUPP for the legacy
 * default stream, or another negative errno.
 */
int gmm_capture_begin(struct gmm_stream *stream);

/**
 * gmm_capture_scratch() - create a tensor that exists only inside the graph
 * @stream: A stream that is capturing
 * @place: enum gmm_place
 * @dtype: enum gmm_dtype
 * @ndim: The rank
 * @shape: @ndim sizes
 * @out: A dense tensor. It and its views can be operands in this capture, on any
 *	of its streams. Its id has no address and needs no gmm_free().
 *
 * It lives from its first use to its last, and starts uninitialised in each launch. Scratch tensors
 * whose lifetimes the edges keep apart share memory. Thousands with overlapping lifetimes on
 * several streams get a coarser plan, which takes near-linear time but may need more memory.
 *
 * Return: 0 or a negative errno.
 */
int gmm_capture_scratch(struct gmm_stream *stream, uint32_t place, uint32_t dtype, uint32_t ndim,
			const int64_t *shape, struct gmm_tensor *out);

/**
 * enum gmm_role - what a binding is to its graph
 * @GMM_ROLE_AUTO: An input unless the graph writes it; then state if a read comes first,
 *	and else an output. A kernel's GMM_WRITE does not count as a read.
 * @GMM_ROLE_INPUT: Only read, and new for each launch
 * @GMM_ROLE_OUTPUT: Written, and its earlier contents do not matter
 * @GMM_ROLE_WEIGHT: Only read, and the same for many launches
 * @GMM_ROLE_STATE: Carried from one launch to the next
 * @GMM_ROLE_SCRATCH: All of the graph's scratch in one place. gmm creates and binds these.
 */
enum gmm_role {
	GMM_ROLE_AUTO = 0,
	GMM_ROLE_INPUT = 1,
	GMM_ROLE_OUTPUT = 2,
	GMM_ROLE_WEIGHT = 3,
	GMM_ROLE_STATE = 4,
	GMM_ROLE_SCRATCH = 5,
};

/**
 * gmm_role_name() - get the name of a role, as used in graph files
 * @role: enum gmm_role
 *
 * Return: "input", "output", "weight", "state" or "scratch"; else NULL.
 */
const char *gmm_role_name(uint32_t role);

/**
 * struct gmm_capture_opts - options of gmm_capture_end()
 * @size: sizeof(struct gmm_capture_opts)
 * @roles: enum gmm_role for each binding; NULL for GMM_ROLE_AUTO throughout
 * @area: The area for its scratch; NULL for a private area
 */
struct gmm_capture_opts {
	size_t size;
	const uint32_t *roles;
	struct gmm_scratch_area *area;
};

/**
 * gmm_capture_end() - end a capture and create its graph
 * @stream: The stream that began the capture. It and those that joined stop
 *	capturing, even if the call fails.
 * @bindings: Named tensors that do not overlap. Each operand must be inside one of them, or
 *	be scratch. A strided one covers its gaps too. Names that start with "gmm." are
 *	reserved.
 * @opts: Options, or NULL
 * @out: The graph, bound to those tensors
 *
 * A kernel's arguments other than its params are copied as they are. The capture fails if one
 * equals the start address of a storage, but gmm cannot tell other pointers from numbers.
 *
 * Return: 0 or a negative errno. If any operation failed during the capture, the graph
 * would lack it, so that error is returned here again.
 */
int gmm_capture_end(struct gmm_stream *stream, const struct gmm_list *bindings,
		    const struct gmm_capture_opts *opts, struct gmm_graph **out);

/**
 * struct gmm_scratch_area_opts - options of gmm_scratch_area_create()
 * @size: sizeof(struct gmm_scratch_area_opts)
 */
struct gmm_scratch_area_opts {
	size_t size;
};

/**
 * gmm_scratch_area_create() - create an area for several graphs to share
 * @gmm: The context
 * @opts: Options, or NULL
 * @out: The area, which grows to fit the largest of its graphs, and never shrinks
 *
 * Return: 0 or a negative errno.
 */
int gmm_scratch_area_create(struct gmm *gmm, const struct gmm_scratch_area_opts *opts,
			    struct gmm_scratch_area **out);

/**
 * gmm_scratch_area_destroy() - release an area, once its graphs are destroyed too
 * @area: The area, or NULL
 */
void gmm_scratch_area_destroy(struct gmm_scratch_area *area);

#ifdef __cplusplus
}
#endif

#endif /* LIBGMM_CAPTURE_H */
