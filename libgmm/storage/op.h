/* SPDX-License-Identifier: MIT */
/* An operation: what a stream either runs or records. It names ids, never addresses. */
#ifndef STORAGE_OP_H
#define STORAGE_OP_H

#include "storage/kernel.h"

struct operand {
	/* In a graph the id is unused, and the offset counts from the start of @binding. */
	struct gmm_tensor tensor;
	size_t binding;
	uint64_t extent; /* bytes from its first element to the end of its last */
	uint32_t align;
	bool write;
};

/* Keeps what a recorded operation writes. It is dropped under no lock. */
struct lease {
	void (*drop)(struct lease *lease);
};

struct op {
	struct list link;
	enum command_kind kind;
	uint64_t count; /* as in struct command, but it may be 0 */
	struct gmm_kernel *kernel;
	void *args; /* a kernel's struct, with its pointers zeroed; a fill's element; a cast's flags */
	size_t args_size;
	struct lease *lease; /* if it has one, it must be recorded and not run */
	bool must_run;
	size_t nr_operands;
	struct operand operands[]; /* each destination, then its source; or a kernel's params */
};

/* One allocation, so free() releases it until it is recorded. */
static inline struct op *op_alloc(enum command_kind kind, size_t nr_operands, size_t args_size)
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

static inline void ops_free(struct list *ops)
{
	struct op *op;

	while ((op = list_pop(ops, struct op, link))) {
		if (op->lease)
			op->lease->drop(op->lease);
		free(op);
	}
}

static inline const char *op_name(enum command_kind kind)
{
	static const char *const names[] = {
		[COMMAND_COPY] = "copy",
		[COMMAND_FILL] = "fill",
		[COMMAND_CAST] = "cast",
		[COMMAND_KERNEL] = "kernel",
	};

	return names[kind];
}

#endif /* STORAGE_OP_H */
