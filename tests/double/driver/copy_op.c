// SPDX-License-Identifier: GPL-2.0
/*
 * Copy operations, including memsets. A copy is validated when it is queued or added to a graph,
 * and stores only addresses. Host memory is read and written when the copy runs.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "memory.h"
#include "work.h"

/* Returns the number of bytes from an operand's first byte through its last. */
size_t operand_extent(const struct operand *operand, struct shape shape)
{
	return ((shape.depth - 1) * operand->layout.rows + shape.height - 1) *
		       operand->layout.pitch +
	       shape.width;
}

static bool is_pinned(uintptr_t start, size_t size, bool written)
{
	for (uintptr_t at = start; at - start < size;) {
		const struct registration *registration = registration_find(at, 1);

		if (!registration || (written && registration->read_only) ||
		    (at != start && !config.copy_spans_registrations))
			return false;
		at = registration->range.end;
	}
	return true;
}

/*
 * Validates an operand. Host memory is passed in as pageable or as a device alias, and is
 * reclassified as pinned if it is registered.
 */
static bool operand_check(struct operand *operand, struct shape shape, bool written,
			  CUcontext context)
{
	const struct registration *registration;
	size_t size = operand_extent(operand, shape);

	if (operand->place == PLACE_DEVICE && (operand->address & ALIAS)) {
		operand->address = registration_unalias(operand->address);
		operand->place = PLACE_PAGEABLE;
	}
	if (operand->place == PLACE_DEVICE)
		return memory_allows(operand->address, size, AS_OWNER, written);
	if (!operand->address || (operand->address & ALIAS) || memory_is_device(operand->address))
		return false;

	registration = registration_find(operand->address, size);
	if (!registration)
		return true;
	if (registration_valid_in(registration, context))
		operand->place = PLACE_PINNED;
	return is_pinned(operand->address, size, written);
}

static void operand_set_device(struct operand *operand)
{
	if (operand->place == PLACE_DEVICE)
		operand->device = region_at(operand->address)->block->device;
}

/* Caller has validated both operands, and @shape is not empty. */
static struct op *copy_op(struct operand to, struct operand from, struct shape shape)
{
	operand_set_device(&to);
	operand_set_device(&from);
	return op_new(&(struct op){ .kind = OP_COPY, .copy = { to, from, shape, memory_tick() } },
		      0);
}

CUresult copy_new(struct operand to, struct operand from, struct shape shape, CUcontext context,
		  struct op **out)
{
	if (!operand_check(&to, shape, true, context) ||
	    !operand_check(&from, shape, false, context))
		return CUDA_ERROR_INVALID_VALUE;
	if (to.address - from.address < shape.width || from.address - to.address < shape.width)
		die("a copy of %zu bytes from %p to %p overlaps itself", shape.width,
		    (void *)from.address, (void *)to.address);
	*out = copy_op(to, from, shape);
	return CUDA_SUCCESS;
}

/* Unlike a copy, a memset needs access from its own context's device. */
CUresult fill_from_params(const CUDA_MEMSET_NODE_PARAMS *p, CUcontext context, struct op **out)
{
	struct shape shape;
	struct operand to;
	uint32_t value;

	if (!p || !p->width || !p->height ||
	    (p->elementSize != 1 && p->elementSize != 2 && p->elementSize != 4) ||
	    p->dst % p->elementSize || p->width > SIZE_MAX / p->elementSize)
		return CUDA_ERROR_INVALID_VALUE;
	shape = (struct shape){ p->width * p->elementSize, p->height, 1 };
	to = (struct operand){ p->dst, PLACE_DEVICE, .layout = { p->dst, .pitch = p->pitch } };
	if (p->height > 1 && (p->pitch < shape.width || p->pitch % p->elementSize ||
			      p->height > SIZE_MAX / p->pitch))
		return CUDA_ERROR_INVALID_VALUE;
	if (!memory_allows(p->dst, operand_extent(&to, shape), context->device, true))
		return CUDA_ERROR_INVALID_VALUE;

	value = p->value;
	if (p->elementSize == 1)
		value = (uint8_t)value * 0x01010101U;
	else if (p->elementSize == 2)
		value = (uint16_t)value * 0x00010001U;
	*out = copy_op(to, (struct operand){ value, PLACE_PATTERN }, shape);
	(*out)->copy.element = p->elementSize;
	return CUDA_SUCCESS;
}

static bool operand_spans_mappings(const struct operand *operand, struct shape shape)
{
	return operand->place == PLACE_DEVICE &&
	       !range_contains(&region_at(operand->address)->range, operand->address,
			       operand_extent(operand, shape));
}

/* Checks that a newly created operation is allowed as a graph node. */
CUresult copy_check_node(const struct op *op)
{
	const struct copy *copy = &op->copy;

	if (op->kind == OP_COPY && config.nodes_one_mapping &&
	    (operand_spans_mappings(&copy->to, copy->shape) ||
	     operand_spans_mappings(&copy->from, copy->shape)))
		return CUDA_ERROR_INVALID_VALUE;
	return CUDA_SUCCESS;
}

/* Replaces @op with one that no longer needs its pageable source. */
struct op *copy_stage(struct op *op)
{
	size_t size = operand_extent(&op->copy.from, op->copy.shape);
	struct op *staged = op_new(op, howmany(size, sizeof(*op->args)));

	memcpy(staged->args, (void *)op->copy.from.address, size);
	staged->copy.from.address = (uintptr_t)staged->args;
	staged->copy.from.place = PLACE_STAGED;
	free(op);
	return staged;
}

/* Returns false if the memory has been freed, which can happen after a graph node is created. */
static bool operand_unprotect(const struct copy *copy, const struct operand *operand, bool written)
{
	size_t size = operand_extent(operand, copy->shape);

	if (operand->place == PLACE_PINNED)
		return is_pinned(operand->address, size, written);
	if (operand->place != PLACE_DEVICE)
		return true;
	if (!config.nodes_follow_remap && memory_remapped(operand->address, size, copy->created_at))
		return false;
	return memory_unprotect(operand->address, size, AS_OWNER, written);
}

/* Returns the pin that holds the byte at @offset, if any. Clamps @size to its registration. */
static const struct pin *operand_pin(const struct operand *operand, size_t offset, size_t *size)
{
	const struct registration *registration;

	if (operand->place != PLACE_PINNED)
		return NULL;
	registration = registration_find(operand->address + offset, 1);
	*size = MIN(*size, registration->range.end - (operand->address + offset));
	return registration->pin;
}

static void move(struct operand to_row, struct operand from_row, size_t width)
{
	for (size_t done = 0; done < width;) {
		uintptr_t to = to_row.address + done, from = from_row.address + done;
		size_t size = width - done;
		const struct pin *to_pin = operand_pin(&to_row, done, &size);
		const struct pin *from_pin = operand_pin(&from_row, done, &size);

		if (to_pin || from_pin)
			pin_copy(to_pin, to, from_pin, from, size);
		else
			memcpy((void *)to, (void *)from, size);
		done += size;
	}
}

static void fill(char *to, uint32_t pattern, size_t size)
{
	memcpy(to, &pattern, MIN(size, sizeof(pattern)));
	for (size_t done = sizeof(pattern); done < size; done *= 2)
		memcpy(to + done, to, MIN(done, size - done));
}

static struct operand operand_row(struct operand operand, size_t y, size_t z)
{
	operand.address += (z * operand.layout.rows + y) * operand.layout.pitch;
	return operand;
}

static void run_rows(const struct copy *copy)
{
	for (size_t z = 0; z < copy->shape.depth; z++) {
		for (size_t y = 0; y < copy->shape.height; y++) {
			struct operand to = operand_row(copy->to, y, z);

			if (copy->from.place == PLACE_PATTERN)
				fill((char *)to.address, (uint32_t)copy->from.address,
				     copy->shape.width);
			else
				move(to, operand_row(copy->from, y, z), copy->shape.width);
		}
	}
}

CUresult copy_run(const struct op *op)
{
	const struct copy *copy = &op->copy;
	CUresult result = CUDA_SUCCESS;

	if (!operand_unprotect(copy, &copy->from, false) ||
	    !operand_unprotect(copy, &copy->to, true))
		result = CUDA_ERROR_ILLEGAL_ADDRESS;
	else
		run_rows(copy);
	memory_protect();
	return result;
}
