// SPDX-License-Identifier: MIT
#include "tensor/list.h"

static void destroy(struct dependant *dependant)
{
	struct lent *lent = container_of(dependant, struct lent, dependant);

	context_remove(lent->gmm, dependant);
	lent->ops->destroy(lent);
}

struct gmm_list *lent_hand_over(struct lent *lent)
{
	lent->dependant.destroy = destroy;
	context_add(lent->gmm, &lent->dependant);
	return &lent->list;
}

/* Tied tensors share an id, and a second free must not replace the caller's message. */
static bool free_storage(struct lent *lent)
{
	struct kept_error callers = {};
	bool freed;

	error_keep(&callers, -EINVAL);
	freed = lent->ops->free_storage(lent);
	error_recall(&callers);
	return freed;
}

void gmm_list_release(struct gmm_list *list)
{
	struct lent *lent = list ? container_of(list, struct lent, list) : NULL;

	if (!lent || context_inherited(lent->gmm))
		return;
	if (!lent->ops->free_storage || free_storage(lent))
		destroy(&lent->dependant);
}
