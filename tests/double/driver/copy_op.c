// SPDX-License-Identifier: GPL-2.0
/*
 * Copies, of which a memset is one kind. A copy is checked when it is queued or made a graph
 * node, and keeps only addresses. Host memory is read and written when the copy runs.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "memory.h"
#include "work.h"

/* From a side's first byte to its last. */
size_t side_extent(const struct side *side, struct shape shape)
{
	return ((shape.depth - 1) * side->layout.rows + shape.height - 1) * side->layout.pitch +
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

/* A host side comes in as pageable, or as a device's alias, and leaves as what it is. */
static bool side_check(struct side *side, struct shape shape, bool written, CUcontext context)
{
	const struct registration *registration;
	size_t size = side_extent(side, shape);

	if (side->place == PLACE_DEVICE && (side->address & ALIAS)) {
		side->address = registration_unalias(side->address);
		side->place = PLACE_PAGEABLE;
	}
	if (side->place == PLACE_DEVICE)
		return memory_allows(side->address, size, AS_OWNER, written);
	if (!side->address || (side->address & ALIAS) || memory_is_device(side->address))
		return false;

	registration = registration_find(side->address, size);
	if (!registration)
		return true;
	if (registration_serves(registration, context))
		side->place = PLACE_PINNED;
	return is_pinned(side->address, size, written);
}

static void side_note_device(struct side *side)
{
	if (side->place == PLACE_DEVICE)
		side->device = region_at(side->address)->block->device;
}

/* The sides have passed their checks, and @shape is not empty. */
static struct op *copy_op(struct side to, struct side from, struct shape shape)
{
	side_note_device(&to);
	side_note_device(&from);
	return op_new(&(struct op){ .kind = OP_COPY, .copy = { to, from, shape, memory_tick() } },
		      0);
}

CUresult copy_new(struct side to, struct side from, struct shape shape, CUcontext context,
		  struct op **out)
{
	if (!side_check(&to, shape, true, context) || !side_check(&from, shape, false, context))
		return CUDA_ERROR_INVALID_VALUE;
	if (to.address - from.address < shape.width || from.address - to.address < shape.width)
		die("a copy of %zu bytes from %p to %p overlaps itself", shape.width,
		    (void *)from.address, (void *)to.address);
	*out = copy_op(to, from, shape);
	return CUDA_SUCCESS;
}

/* Unlike a copy, a memset needs its own device's rights. */
CUresult fill_from_params(const CUDA_MEMSET_NODE_PARAMS *p, CUcontext context, struct op **out)
{
	struct shape shape;
	struct side to;
	uint32_t value;

	if (!p || !p->width || !p->height ||
	    (p->elementSize != 1 && p->elementSize != 2 && p->elementSize != 4) ||
	    p->dst % p->elementSize || p->width > SIZE_MAX / p->elementSize)
		return CUDA_ERROR_INVALID_VALUE;
	shape = (struct shape){ p->width * p->elementSize, p->height, 1 };
	to = (struct side){ p->dst, PLACE_DEVICE, .layout = { p->dst, .pitch = p->pitch } };
	if (p->height > 1 && (p->pitch < shape.width || p->pitch % p->elementSize ||
			      p->height > SIZE_MAX / p->pitch))
		return CUDA_ERROR_INVALID_VALUE;
	if (!memory_allows(p->dst, side_extent(&to, shape), context->device, true))
		return CUDA_ERROR_INVALID_VALUE;

	value = p->value;
	if (p->elementSize == 1)
		value = (uint8_t)value * 0x01010101U;
	else if (p->elementSize == 2)
		value = (uint16_t)value * 0x00010001U;
	*out = copy_op(to, (struct side){ value, PLACE_PATTERN }, shape);
	(*out)->copy.element = p->elementSize;
	return CUDA_SUCCESS;
}

static bool side_spans(const struct side *side, struct shape shape)
{
	return side->place == PLACE_DEVICE && !range_holds(&region_at(side->address)->range,
							   side->address, side_extent(side, shape));
}

/* Whether an operation that has just been made may become a graph's node. */
CUresult copy_check_node(const struct op *op)
{
	const struct copy *copy = &op->copy;

	if (op->kind == OP_COPY && config.nodes_one_mapping &&
	    (side_spans(&copy->to, copy->shape) || side_spans(&copy->from, copy->shape)))
		return CUDA_ERROR_INVALID_VALUE;
	return CUDA_SUCCESS;
}

/* Replaces @op with one that no longer needs its pageable source. */
struct op *copy_stage(struct op *op)
{
	size_t size = side_extent(&op->copy.from, op->copy.shape);
	struct op *staged = op_new(op, howmany(size, sizeof(*op->args)));

	memcpy(staged->args, (void *)op->copy.from.address, size);
	staged->copy.from.address = (uintptr_t)staged->args;
	staged->copy.from.place = PLACE_STAGED;
	free(op);
	return staged;
}

/* False if the memory has gone, as it may have since a graph's node was made. */
static bool side_open(const struct copy *copy, const struct side *side, bool written)
{
	size_t size = side_extent(side, copy->shape);

	if (side->place == PLACE_PINNED)
		return is_pinned(side->address, size, written);
	if (side->place != PLACE_DEVICE)
		return true;
	if (!config.nodes_follow_remap && memory_remapped(side->address, size, copy->made))
		return false;
	return memory_open(side->address, size, AS_OWNER, written);
}

/* The pin that holds the byte at @offset, if any. Cuts @size down to what that covers. */
static const struct pin *side_pin(const struct side *side, size_t offset, size_t *size)
{
	const struct registration *registration;

	if (side->place != PLACE_PINNED)
		return NULL;
	registration = registration_find(side->address + offset, 1);
	*size = MIN(*size, registration->range.end - (side->address + offset));
	return registration->pin;
}

static void move(struct side to_row, struct side from_row, size_t width)
{
	for (size_t done = 0; done < width;) {
		uintptr_t to = to_row.address + done, from = from_row.address + done;
		size_t size = width - done;
		const struct pin *to_pin = side_pin(&to_row, done, &size);
		const struct pin *from_pin = side_pin(&from_row, done, &size);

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

static struct side side_row(struct side side, size_t y, size_t z)
{
	side.address += (z * side.layout.rows + y) * side.layout.pitch;
	return side;
}

static void run_rows(const struct copy *copy)
{
	for (size_t z = 0; z < copy->shape.depth; z++) {
		for (size_t y = 0; y < copy->shape.height; y++) {
			struct side to = side_row(copy->to, y, z);

			if (copy->from.place == PLACE_PATTERN)
				fill((char *)to.address, (uint32_t)copy->from.address,
				     copy->shape.width);
			else
				move(to, side_row(copy->from, y, z), copy->shape.width);
		}
	}
}

CUresult copy_run(const struct op *op)
{
	const struct copy *copy = &op->copy;
	CUresult result = CUDA_SUCCESS;

	if (!side_open(copy, &copy->from, false) || !side_open(copy, &copy->to, true))
		result = CUDA_ERROR_ILLEGAL_ADDRESS;
	else
		run_rows(copy);
	memory_close();
	return result;
}
