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
static bool side_check(struct side *side, size_t size, bool written, CUcontext context)
{
	const struct registration *registration;

	if (side->place == PLACE_DEVICE && (side->address & ALIAS))
		*side = (struct side){ registration_unalias(side->address), PLACE_PAGEABLE,
				       side->type };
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

/* The sides have passed their checks, and @size is not 0. */
static struct op *copy_op(struct side to, struct side from, size_t size)
{
	side_note_device(&to);
	side_note_device(&from);
	return op_new(&(struct op){ .kind = OP_COPY, .copy = { to, from, size, memory_tick() } },
		      0);
}

CUresult copy_new(struct side to, struct side from, size_t size, CUcontext context, struct op **out)
{
	if (!side_check(&to, size, true, context) || !side_check(&from, size, false, context))
		return CUDA_ERROR_INVALID_VALUE;
	if (to.address - from.address < size || from.address - to.address < size)
		die("a copy of %zu bytes from %p to %p overlaps itself", size, (void *)from.address,
		    (void *)to.address);
	*out = copy_op(to, from, size);
	return CUDA_SUCCESS;
}

/* Sets @count elements of @width bytes. Unlike a copy, it needs its own device's rights. */
CUresult fill_new(uintptr_t to, uint32_t value, size_t width, size_t count, CUcontext context,
		  struct op **out)
{
	if (to % width || count > SIZE_MAX / width ||
	    !memory_allows(to, count * width, context->device, true))
		return CUDA_ERROR_INVALID_VALUE;
	if (width == 1)
		value = (uint8_t)value * 0x01010101U;
	else if (width == 2)
		value = (uint16_t)value * 0x00010001U;
	*out = copy_op((struct side){ to, PLACE_DEVICE }, (struct side){ value, PLACE_PATTERN },
		       count * width);
	(*out)->copy.element = width;
	return CUDA_SUCCESS;
}

static bool side_spans(const struct side *side, size_t size)
{
	return side->place == PLACE_DEVICE &&
	       !range_holds(&region_at(side->address)->range, side->address, size);
}

/* Whether an operation that has just been made may become a graph's node. */
CUresult copy_check_node(const struct op *op)
{
	const struct copy *copy = &op->copy;

	if (op->kind == OP_COPY && config.nodes_one_mapping &&
	    (side_spans(&copy->to, copy->size) || side_spans(&copy->from, copy->size)))
		return CUDA_ERROR_INVALID_VALUE;
	return CUDA_SUCCESS;
}

/* Replaces @op with one that no longer needs its pageable source. */
struct op *copy_stage(struct op *op)
{
	struct op *staged = op_new(op, howmany(op->copy.size, sizeof(*op->args)));

	memcpy(staged->args, (void *)op->copy.from.address, op->copy.size);
	staged->copy.from = (struct side){ (uintptr_t)staged->args, PLACE_STAGED };
	free(op);
	return staged;
}

/* False if the memory has gone, as it may have since a graph's node was made. */
static bool side_open(const struct copy *copy, const struct side *side, bool written)
{
	if (side->place == PLACE_PINNED)
		return is_pinned(side->address, copy->size, written);
	if (side->place != PLACE_DEVICE)
		return true;
	if (!config.nodes_follow_remap && memory_remapped(side->address, copy->size, copy->made))
		return false;
	return memory_open(side->address, copy->size, AS_OWNER, written);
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

static void move(const struct copy *copy)
{
	for (size_t done = 0; done < copy->size;) {
		uintptr_t to = copy->to.address + done, from = copy->from.address + done;
		size_t size = copy->size - done;
		const struct pin *to_pin = side_pin(&copy->to, done, &size);
		const struct pin *from_pin = side_pin(&copy->from, done, &size);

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

CUresult copy_run(const struct op *op)
{
	const struct copy *copy = &op->copy;
	CUresult result = CUDA_SUCCESS;

	if (!side_open(copy, &copy->from, false) || !side_open(copy, &copy->to, true))
		result = CUDA_ERROR_ILLEGAL_ADDRESS;
	else if (copy->from.place == PLACE_PATTERN)
		fill((char *)copy->to.address, (uint32_t)copy->from.address, copy->size);
	else
		move(copy);
	memory_close();
	return result;
}
