// SPDX-License-Identifier: MIT
/* Finds the tensors of a save that share memory, under whichever ids. */
#include <string.h>

#include "save/plan.h"

struct sharer {
	struct item *item;
	const struct gmm_tensor *tensor;
};

static int compare_layouts(const struct gmm_tensor *a, const struct gmm_tensor *b)
{
	if (a->ndim != b->ndim)
		return compare(a->ndim, b->ndim);
	for (uint32_t i = 0; i < a->ndim; i++) {
		if (a->shape[i] != b->shape[i])
			return compare(a->shape[i], b->shape[i]);
		if (a->shape[i] > 1 && a->strides[i] != b->strides[i])
			return compare(a->strides[i], b->strides[i]);
	}
	return 0;
}

/* 0 for a tie. A dense tensor comes before all that lie inside it. */
static int compare_memory(const struct sharer *left, const struct sharer *right)
{
	const struct input *a = &left->item->input, *b = &right->item->input;

	if (a->dtype != b->dtype)
		return compare(a->dtype, b->dtype);
	if (a->addr != b->addr)
		return compare((uintptr_t)a->addr, (uintptr_t)b->addr);
	if (a->extent != b->extent)
		return compare(b->extent, a->extent);
	if (a->ndim != b->ndim)
		return compare(a->ndim, b->ndim);
	return compare_layouts(left->tensor, right->tensor);
}

static int by_memory_and_name(const void *left, const void *right)
{
	const struct sharer *a = left, *b = right;
	int order = compare_memory(a, b);

	return order ? order : strcmp(a->item->entry.name, b->item->entry.name);
}

static int by_memory_and_position(const void *left, const void *right)
{
	const struct sharer *a = left, *b = right;
	int order = compare_memory(a, b);

	return order ? order : (a->item > b->item) - (a->item < b->item);
}

/* Makes @inner a view of @outer, which is dense and starts no later, if it lies inside that. */
static bool enclose(const struct sharer *outer, const struct sharer *inner)
{
	const struct input *o = &outer->item->input, *i = &inner->item->input;
	uint64_t width = gmm_dtype_bits(i->dtype) / 8;
	uint64_t offset = (uintptr_t)i->addr - (uintptr_t)o->addr;
	struct gmm_writer_entry *entry = &inner->item->entry;

	if (o->dtype != i->dtype || !width || offset % width || offset + i->extent > o->extent)
		return false;
	entry->view_of = outer->item->entry.name;
	entry->offset = offset / width;
	entry->strides = i->ndim ? inner->tensor->strides : NULL;
	return true;
}

int plan_share(struct plan *plan, const struct gmm_tensor *tensors, uint32_t flags)
{
	struct sharer *all = new_array(plan->count, sizeof(*all));
	const struct sharer *stored = NULL, *outer = NULL;
	size_t count = 0;

	if (!all)
		return no_memory();
	for (size_t i = 0; i < plan->count; i++)
		if (plan->items[i].input.extent)
			all[count++] = (struct sharer){ &plan->items[i], &tensors[i] };
	/* Where only one name of a tie is stored, other readers look for the model's first. */
	qsort(all, count, sizeof(*all),
	      stores_ties_once(flags) ? by_memory_and_position : by_memory_and_name);

	for (const struct sharer *s = all; s < all + count; s++) {
		if (stored && !compare_memory(stored, s)) {
			s->item->entry.view_of = stored->item->entry.name;
		} else if (!outer || !enclose(outer, s)) {
			stored = s;
			if ((flags & GMM_SAVE_KEEP_VIEWS) && !s->item->input.ndim)
				outer = s;
		}
	}
	free(all);
	return 0;
}
