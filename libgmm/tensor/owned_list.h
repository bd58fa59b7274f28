/* SPDX-License-Identifier: MIT */
/* The lists that the library makes for a caller, who gives them back with gmm_list_release(). */
#ifndef TENSOR_LIST_H
#define TENSOR_LIST_H

#include "context/context.h"

struct lent;

struct lent_ops {
	/* Frees the storage that goes with the list. False if the list must stay. May be NULL. */
	bool (*free_storage)(struct lent *lent);
	/* Frees the rest. gmm_close() calls this alone, since all storage goes then. */
	void (*destroy)(struct lent *lent);
};

/* The caller may change @list, so its maker keeps what has to be freed beside it. */
struct lent {
	struct gmm_list list;
	struct gmm *gmm;
	const struct lent_ops *ops;
	struct dependant dependant;
};

/* Leaves @lent, whose other fields are set, to the caller and to gmm_close(). */
struct gmm_list *lent_hand_over(struct lent *lent);

#endif /* TENSOR_LIST_H */
