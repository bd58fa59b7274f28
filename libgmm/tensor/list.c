// SPDX-License-Identifier: MIT
/* Lists of tensors: validation, lookup by name, and the release of those that the library made. */
#include <string.h>

#include "tensor/owned_list.h"
#include "tensor/tensor.h"

int tensor_list_check(const struct gmm_list *list, bool named)
{
	if (!list || (list->count && !list->tensors))
		return fail(-EINVAL, "the list of tensors is NULL");
	for (size_t i = 0; named && i < list->count; i++)
		if (!list->names || !list->names[i])
			return fail(-EINVAL, "tensor %zu of the list has no name", i);
	return 0;
}

void tensor_list_prefix_error(const struct gmm_list *list, size_t index)
{
	if (list->names && list->names[index])
		error_prefix("tensor \"%s\"", list->names[index]);
	else
		error_prefix("tensor %zu", index);
}

struct gmm_tensor *gmm_list_find(const struct gmm_list *list, const char *name)
{
	for (size_t i = 0; list && list->names && name && i < list->count; i++)
		if (list->names[i] && !strcmp(list->names[i], name))
			return &list->tensors[i];
	return NULL;
}

static void destroy(struct context_child *child)
{
	struct owned_list *owned = container_of(child, struct owned_list, child);

	context_remove(owned->gmm, child);
	owned->ops->destroy(owned);
}

struct gmm_list *owned_list_publish(struct owned_list *owned)
{
	context_add(owned->gmm, &owned->child, destroy);
	return &owned->list;
}

/* Tied tensors share an id, and the failed second free must not replace the caller's message. */
static bool free_storage(struct owned_list *owned)
{
	struct saved_error saved = {};
	bool freed;

	error_save(&saved, -EINVAL);
	freed = owned->ops->free_storage(owned);
	error_restore(&saved);
	return freed;
}

void gmm_list_release(struct gmm_list *list)
{
	struct owned_list *owned = list ? container_of(list, struct owned_list, list) : NULL;

	if (!owned || context_inherited(owned->gmm))
		return;
	if (!owned->ops->free_storage || free_storage(owned))
		destroy(&owned->child);
}
