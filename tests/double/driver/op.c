// SPDX-License-Identifier: GPL-2.0
/* Making operations, and telling what memory one needs. */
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

struct op *op_clone(const struct op *op)
{
	struct op *clone = op_new(op, op->words);

	memcpy(clone->args, op->args, op->words * sizeof(*op->args));
	return clone;
}

static bool side_uses(const struct side *side, size_t size, const struct range *range,
		      enum place place)
{
	return side->place == place && range_meets(range, side->address, size);
}

/* A kernel is taken to use whatever a word of its arguments points into. */
bool op_uses(const struct op *op, const struct range *range, enum place place)
{
	if (op->kind == OP_COPY)
		return side_uses(&op->copy.to, op->copy.size, range, place) ||
		       side_uses(&op->copy.from, op->copy.size, range, place);
	for (size_t i = 0; i < op->words; i++) {
		uintptr_t word = op->args[i];

		if (range_holds(range, place == PLACE_DEVICE ? word : registration_unalias(word),
				1))
			return true;
	}
	return false;
}
