/* SPDX-License-Identifier: MIT */
#ifndef LIBGMM_IMPORT_H
#define LIBGMM_IMPORT_H

#include <libgmm/graph.h>

#ifdef __cplusplus
extern "C" {
#endif

/*
 * A graph that other code captured holds addresses inside arguments whose layout gmm does
 * not know, and gmm never changes those. So each binding keeps the memory that it was
 * captured with, its *slot*. Bound to another tensor, it is either
 *
 *  - *typed*: only copy and memset nodes use it, and no kernel's argument points into its
 *    storage. They are pointed at the tensor, if that is on the device or in gmm's own host
 *    memory; or
 *  - *opaque*: each launch copies the tensor into the slot, and back if it is written.
 *
 * That copy replaces what the slot held, also for other graphs that are bound to it. The slot must
 * stay alive. A tensor with gaps between its elements is never bound that way.
 */

/**
 * enum gmm_import_flags - how to import
 * @GMM_IMPORT_OPAQUE: Treat every binding as opaque. Set this if a kernel may reach one by
 *	a pointer that is not among its arguments, but in a table in memory.
 */
enum gmm_import_flags {
	GMM_IMPORT_OPAQUE = 1 << 0,
};

/**
 * struct gmm_site - eight bytes of a kernel's arguments
 * @kernel: The kernel's name, as errors quote it
 * @offset: From the start of its first argument
 */
struct gmm_site {
	const char *kernel;
	uint64_t offset;
};

/**
 * struct gmm_extent - a range of addresses
 * @start: The first address
 * @bytes: Its length
 */
struct gmm_extent {
	uint64_t start;
	uint64_t bytes;
};

/**
 * struct gmm_operator - one call that a framework made during the capture
 * @before: The nodes from gmm_import_position() just before the call
 * @nr_before: How many
 * @last: The single node from gmm_import_position() just after it
 * @memory: The memory of each tensor that the call took or returned
 * @nr_memory: How many
 */
struct gmm_operator {
	void *const *before;
	size_t nr_before;
	void *last;
	const struct gmm_extent *memory;
	size_t nr_memory;
};

/**
 * struct gmm_operators - separates real pointers from uninitialised argument bytes
 * @each: The calls, in any order. Kernels that belong to no call are scanned in full.
 * @count: How many
 * @kernels: NULL-terminated. A kernel whose name contains one of these strings uses only
 *	its call's memory and @temporaries, so no other word of its arguments is a pointer.
 *	Leave out libraries that have a workspace, such as cuBLAS.
 * @temporaries: Memory that any call may have allocated and freed again
 * @nr_temporaries: How many
 */
struct gmm_operators {
	const struct gmm_operator *each;
	size_t count;
	const char *const *kernels;
	const struct gmm_extent *temporaries;
	size_t nr_temporaries;
};

/**
 * gmm_import_position() - get the current dependencies of a CUDA capture
 * @gmm: The context, which has a GPU and a driver of 12.4 or later
 * @custream: A CUstream of the device's primary context
 * @nodes: Set to the nodes that the stream's next node will depend on. The array is the
 *	driver's, and is valid until the next call on the stream.
 * @count: Set to how many
 *
 * Return: 0, -ENOENT if the stream is not being captured, or another negative errno.
 */
int gmm_import_position(struct gmm *gmm, void *custream, void *const **nodes, size_t *count);

/**
 * typedef gmm_pointer_fn - receives a word of a graph that may be a pointer
 * @arg: The caller's
 * @kernel: The name of the kernel that takes it, or NULL for an operand of a copy or a memset
 * @addr: The word
 * @param_size: The size of the parameter that it is in. One of more than 8 bytes is a struct,
 *	whose padding may hold anything.
 */
typedef void (*gmm_pointer_fn)(void *arg, const char *kernel, uint64_t addr, size_t param_size);

/**
 * gmm_import_list_pointers() - find the memory that a CUgraph uses outside a framework's calls
 * @gmm: The context, which has a GPU and a driver of 12.4 or later
 * @cugraph: A CUgraph or cudaGraph_t of the device's primary context
 * @operators: The calls whose kernels are left out, or NULL. Their @memory is not read.
 * @fn: Called for each copy and memset operand, and each aligned word of another kernel's
 *	arguments that is in the range of user addresses
 * @arg: For @fn
 *
 * Return: 0 or a negative errno.
 */
int gmm_import_list_pointers(struct gmm *gmm, void *cugraph, const struct gmm_operators *operators,
			     gmm_pointer_fn fn, void *arg);

/**
 * struct gmm_import_opts - options of gmm_graph_import()
 * @size: sizeof(struct gmm_import_opts)
 * @roles: enum gmm_role for each binding; NULL for GMM_ROLE_AUTO throughout, which treats
 *	an opaque or partly written binding as state. gmm assumes that an input or a weight
 *	is only read, and that each launch writes all of an output.
 * @ignored: Sites that look like pointers but are not, such as padding
 * @nr_ignored: How many
 * @flags: enum gmm_import_flags
 * @reserved: Zero
 * @operators: The memory that each call of the capture used, or NULL
 */
struct gmm_import_opts {
	size_t size;
	const uint32_t *roles;
	const struct gmm_site *ignored;
	size_t nr_ignored;
	uint32_t flags;
	uint32_t reserved;
	const struct gmm_operators *operators;
};

/**
 * gmm_graph_import() - create a graph from a CUgraph
 * @gmm: The context, which has a GPU and a driver of 12.4 or later
 * @cugraph: A CUgraph or cudaGraph_t of the device's primary context. The caller keeps
 *	ownership and may destroy it after the call; its kernels' modules must stay loaded.
 *	One that CUDA cannot clone must not have been instantiated.
 * @bindings: Named tensors that it was captured with, and that do not overlap
 * @opts: Options, or NULL
 * @out: The graph, bound to those tensors
 *
 * A launch checks the bindings, the slots that it needs, and every other storage of gmm's and every
 * other allocation on the GPU that a node is known to point at. It counts as a write to those slots
 * and to that other memory, unless it is read-only. Graphs that point into one arena may share a
 * workspace, so their launches are serialised. Other graphs are not ordered. Node priorities are
 * enabled, as in PyTorch.
 *
 * Return: 0, -ESTALE if a node points at memory that gmm has freed, -EOPNOTSUPP on
 * the host backend or an older driver, or another negative errno.
 */
int gmm_graph_import(struct gmm *gmm, void *cugraph, const struct gmm_list *bindings,
		     const struct gmm_import_opts *opts, struct gmm_graph **out);

#ifdef __cplusplus
}
#endif

#endif /* LIBGMM_IMPORT_H */
