// SPDX-License-Identifier: GPL-2.0
/* Creating operations, and querying their type and the memory that they use. */
#include <string.h>

#include "memory.h"
#include "work.h"

struct op *op_new(const struct op *model, size_t words)
{
	struct op *op = xcalloc(sizeof(*op) + words * sizeof(*op->args));

	*op = *model;
	op->next = NULL;
	op->words = words;
	return op;
}

struct op *op_marker(CUgraphNodeType type, CUevent event)
{
	return op_new(&(struct op){ .kind = OP_MARKER, .marker = { type, event } }, 0);
}

/* A graph does not keep its kernels' modules loaded. */
void op_need_module(const struct op *op)
{
	if (op->kind == OP_LAUNCH && !module_is_loaded(op->launch.module))
		die("a graph uses kernel %s, whose module has been unloaded",
		    op->launch.emulated ? op->launch.emulated->name : "(not emulated)");
}

struct op *op_clone(const struct op *op)
{
	struct op *clone = op_new(op, op->words);

	op_need_module(op);
	memcpy(clone->args, op->args, op->words * sizeof(*op->args));
	return clone;
}

CUgraphNodeType op_node_type(const struct op *op)
{
	switch (op->kind) {
	case OP_COPY:
		return op->copy.from.place == PLACE_PATTERN ? CU_GRAPH_NODE_TYPE_MEMSET :
							      CU_GRAPH_NODE_TYPE_MEMCPY;
	case OP_LAUNCH:
		return CU_GRAPH_NODE_TYPE_KERNEL;
	case OP_HOST:
		return CU_GRAPH_NODE_TYPE_HOST;
	case OP_MARKER:
		return op->marker.type;
	default:
		return CU_GRAPH_NODE_TYPE_EMPTY;
	}
}

static bool operand_uses(const struct operand *operand, struct shape shape,
			 const struct range *range, enum place place)
{
	return operand->place == place &&
	       range_overlaps(range, operand->address, operand_extent(operand, shape));
}

/* A kernel is assumed to use any memory that a word of its arguments points into. */
bool op_uses(const struct op *op, const struct range *range, enum place place)
{
	if (op->kind == OP_COPY)
		return operand_uses(&op->copy.to, op->copy.shape, range, place) ||
		       operand_uses(&op->copy.from, op->copy.shape, range, place);
	for (size_t i = 0; i < op->words; i++) {
		uintptr_t word = op->args[i];

		if (range_contains(range, place == PLACE_DEVICE ? word : registration_unalias(word),
				   1))
			return true;
	}
	return false;
}
