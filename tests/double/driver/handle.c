// SPDX-License-Identifier: GPL-2.0
/* The table of all handles that clients hold. */
#include "driver.h"

/* Above the special stream handles, and low enough to fault if dereferenced. */
#define FIRST_HANDLE 0x100

struct slot {
	const struct handle_type *type; /* NULL if the slot is free */
	void *object;
	CUcontext context;
	size_t next_free;
};

static struct slot *slots;
static size_t slot_count;
static size_t first_free = SIZE_MAX;

void *handle_new(const struct handle_type *type, void *object)
{
	size_t index = first_free;

	if (index == SIZE_MAX) {
		slots = xgrow(slots, slot_count, sizeof(*slots));
		index = slot_count++;
	} else {
		first_free = slots[index].next_free;
	}
	slots[index] = (struct slot){ type, object, type->global ? NULL : context_current() };
	counters.objects += !type->part && !type->implicit;
	return (void *)(FIRST_HANDLE + index);
}

void *handle_get(const struct handle_type *type, const void *handle)
{
	size_t index = (uintptr_t)handle - FIRST_HANDLE;

	return index < slot_count && slots[index].type == type ? slots[index].object : NULL;
}

/* Returns the context that was current when @handle was created. @handle must be live. */
CUcontext handle_context(const void *handle)
{
	return slots[(uintptr_t)handle - FIRST_HANDLE].context;
}

void handle_move(const void *handle, CUcontext context)
{
	slots[(uintptr_t)handle - FIRST_HANDLE].context = context;
}

static void slot_free(size_t index)
{
	struct slot slot = slots[index];

	if (slot.type->release)
		slot.type->release(slot.object);
	counters.objects -= !slot.type->part && !slot.type->implicit;
	slots[index] = (struct slot){ .next_free = first_free };
	first_free = index;
}

bool handle_free(const struct handle_type *type, const void *handle)
{
	if (!handle_get(type, handle))
		return false;
	slot_free((uintptr_t)handle - FIRST_HANDLE);
	return true;
}

void handle_free_all(CUcontext context)
{
	for (size_t i = 0; i < slot_count; i++)
		if (slots[i].type && !slots[i].type->part && slots[i].context == context)
			slot_free(i);
}
