/* SPDX-License-Identifier: MIT */
/* The work that a backend runs: commands, batches of them, and batches that are replayed. */
#ifndef DEVICE_COMMAND_H
#define DEVICE_COMMAND_H

#include <libgmm/tensor.h>

#include "device/memory.h"

/*
 * The cast of one tensor. Its dtypes are a supported pair, or else are equal and a whole number of
 * bytes, which are copied unchanged. Both sides are aligned to their elements.
 *
 * Dimensions are merged as far as both sides allow, none has size 1 unless it is the only one, and
 * they are sorted by descending destination stride.
 */
struct cast {
	char *dst;
	const char *src;
	uint64_t count; /* elements; never 0 */
	uint8_t to, from; /* enum gmm_dtype */
	bool saturate; /* F8_E4M3 overflows to its largest value, and not to NaN */
	uint8_t ndim; /* at least 1 */
	uint64_t shape[GMM_MAX_DIMS];
	uint64_t dst_strides[GMM_MAX_DIMS], src_strides[GMM_MAX_DIMS]; /* in elements */
};

/* A command of up to this many casts makes the backend allocate no device or pinned memory. */
#define CASTS_INLINE 5

/* Returns the dimension with the smallest source stride: the last, unless the cast transposes. */
static inline unsigned int cast_source_dim(const struct cast *cast)
{
	unsigned int best = cast->ndim - 1;

	for (unsigned int d = best; d--;)
		if (cast->src_strides[d] && cast->src_strides[d] < cast->src_strides[best])
			best = d;
	return best;
}

/* The GPUs of an eager copy from one to another, valid until it is submitted. Otherwise NULL. */
struct peer_copy {
	struct device *dst, *src;
};

enum command_kind {
	COMMAND_COPY,
	COMMAND_FILL,
	COMMAND_CAST,
	COMMAND_KERNEL,
	COMMAND_FOREIGN, /* launches the whole of replay->foreign */
};

struct command {
	enum command_kind kind;
	uint64_t count; /* a copy's bytes, else total elements or indices; 0 only in a host call */
	char *dst;
	const char *src;
	union {
		struct {
			enum memory_kind dst, src;
			struct peer_copy peer;
		} copy;
		struct {
			uint64_t element;
			uint32_t width;
		} fill;
		struct {
			/* These may run in any order: none writes what another reads or writes. */
			struct cast *each;
			size_t nr;
			bool on_cpu; /* all of them are in host memory, or else none is */
		} cast;
		struct {
			void (*host)(const void *args, uint64_t begin, uint64_t end);
			void *function; /* from find_kernel() */
			void *args;
			uint32_t grain; /* as in struct gmm_kernel_def */
			bool on_cpu; /* a host call: @host runs once, even with a GPU */
		} kernel;
	};
};

/* A node of a graph: consecutive commands, which run in order. */
struct replay_node {
	size_t end; /* one past its last command; it starts at the previous node's end */
	const size_t *after; /* the earlier nodes that it depends on, without duplicates */
	size_t nr_after;
};

/*
 * The state that all batches of one graph share, whatever the graph is bound to. After an attempt
 * to prepare one, even a failed one, the earlier ones may finish but may not be submitted again.
 */
struct replay {
	struct replay_node *nodes; /* a backend may also run them one by one, in this order */
	size_t nr_nodes;
	struct foreign *foreign; /* instead of @nodes; the commands then run in order */
	void *executable; /* private to the backend */
	uint64_t instantiations, updates;
};

struct batch {
	struct command *commands;
	size_t count;
	/*
	 * Optional. Called just before the CPU accesses the commands' memory; if it returns false,
	 * the access is skipped. It must not block.
	 */
	bool (*precheck)(const struct batch *batch);
	struct replay *replay; /* set if the batch will be replayed; read only by prepare() */
	void *prepared; /* private to the backend */
};

static inline bool batch_may_run(const struct batch *batch)
{
	return !batch->precheck || batch->precheck(batch);
}

#endif /* DEVICE_COMMAND_H */
