/* SPDX-License-Identifier: MIT */
/* Lists that the library creates for a caller, who frees them with gmm_list_release(). */
#ifndef TENSOR_OWNED_LIST_H
#define TENSOR_OWNED_LIST_H

#include "context/context.h"

struct owned_list;

struct owned_list_ops {
	/* Optional. Frees the list's storage. Returns false if the list must not be freed yet. */
	bool (*free_storage)(struct owned_list *owned);
	/* Frees the rest. gmm_close() calls only this, since it frees all storage itself. */
	void (*destroy)(struct owned_list *owned);
};

/* The caller may modify @list, so its creator keeps what must be freed in an enclosing struct. */
struct owned_list {
	struct gmm_list list;
	struct gmm *gmm;
	const struct owned_list_ops *ops;
	struct context_child child;
};

/* Registers @owned, whose other fields are set, with its context. Returns the caller's list. */
struct gmm_list *owned_list_publish(struct owned_list *owned);

#endif /* TENSOR_OWNED_LIST_H */
