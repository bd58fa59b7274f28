/* SPDX-License-Identifier: MIT */
/* An operation: what a stream either runs or records. It names ids, never addresses. */
#ifndef STREAM_OP_H
#define STREAM_OP_H

#include "stream/kernel.h"

enum op_kind {
	OP_COPY,
	OP_FILL,
	OP_PUT,
	OP_CAST,
	OP_KERNEL,
};

struct operand {
	/* In a graph, the id is unused, and the offset counts from the start of @binding. */
	struct gmm_tensor tensor;
	size_t binding;
	uint64_t extent; /* bytes from its first element to the end of its last */
	uint32_t align;
	bool write;
};

struct op {
	enum op_kind kind;
	uint64_t count; /* as in struct command, but it may be 0 */
	struct gmm_kernel *kernel;
	/* A kernel's struct with its pointers zeroed, a fill's or put's bytes, or a cast's flags. */
	void *args;
	size_t args_size;
	bool must_run; /* it is an error to record it */
	struct peer_copy peer;

	/* Set when it is recorded. */
	size_t *after; /* the sorted indices of the operations that it depends on */
	size_t nr_after;
	size_t chain; /* the index of the capture's member that recorded it */

	size_t nr_operands;
	struct operand operands[]; /* each destination, then its source; or a kernel's params */
};

static inline struct op *op_alloc(enum op_kind kind, size_t nr_operands, size_t args_size)
{
	size_t head = sizeof(struct op) + nr_operands * sizeof(struct operand);
	struct op *op = calloc(1, head + args_size);

	if (op) {
		op->kind = kind;
		op->args = (char *)op + head;
		op->args_size = args_size;
		op->nr_operands = nr_operands;
	}
	return op;
}

static inline void op_free(struct op *op)
{
	if (op)
		free(op->after);
	free(op);
}

static inline const char *op_name(enum op_kind kind)
{
	static const char *const names[] = {
		[OP_COPY] = "copy", [OP_FILL] = "fill",	    [OP_PUT] = "put",
		[OP_CAST] = "cast", [OP_KERNEL] = "kernel",
	};

	return names[kind];
}

#endif /* STREAM_OP_H */
