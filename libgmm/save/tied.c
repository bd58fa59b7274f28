// SPDX-License-Identifier: MIT
/* Finds the tensors of a save that share memory, even under different ids. */
#include <string.h>

#include "save/plan.h"

struct tie_candidate {
	struct save_entry *item;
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

/* Returns 0 for tied tensors. A dense tensor sorts before all that are inside it. */
static int compare_memory(const struct tie_candidate *left, const struct tie_candidate *right)
{
	const struct tensor_input *a = &left->item->input, *b = &right->item->input;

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
	const struct tie_candidate *a = left, *b = right;
	int order = compare_memory(a, b);

	return order ? order : strcmp(a->item->entry.name, b->item->entry.name);
}

static int by_memory_and_position(const void *left, const void *right)
{
	const struct tie_candidate *a = left, *b = right;
	int order = compare_memory(a, b);

	return order ? order : (a->item > b->item) - (a->item < b->item);
}

/* Makes @inner a view of @outer if it is inside it. @outer is dense, and starts no later. */
static bool enclose(const struct tie_candidate *outer, const struct tie_candidate *inner)
{
	const struct tensor_input *o = &outer->item->input, *i = &inner->item->input;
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

int plan_find_ties(struct save_plan *plan, const struct gmm_tensor *tensors, uint32_t flags)
{
	struct tie_candidate *all = new_array(plan->count, sizeof(*all));
	const struct tie_candidate *stored = NULL, *outer = NULL;
	size_t count = 0;

	if (!all)
		return no_memory();
	for (size_t i = 0; i < plan->count; i++)
		if (plan->entries[i].input.extent)
			all[count++] = (struct tie_candidate){ &plan->entries[i], &tensors[i] };
	/* If only one name of a tie is stored, other readers expect the model's first. */
	qsort(all, count, sizeof(*all),
	      stores_ties_once(flags) ? by_memory_and_position : by_memory_and_name);

	for (const struct tie_candidate *s = all; s < all + count; s++) {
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
