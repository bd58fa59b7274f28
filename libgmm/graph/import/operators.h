/* SPDX-License-Identifier: MIT */
/*
 * A framework leaves some bytes of its kernels' arguments uninitialised, and they may hold old
 * pointers from the stack. If it reports the tensors of each call, those can be told from real
 * pointers.
 */
#ifndef GRAPH_IMPORT_OPERATORS_H
#define GRAPH_IMPORT_OPERATORS_H

#include <libgmm/import.h>

#include "device/foreign.h"

/* Checks the caller's @operators, which may be NULL. */
int operators_check(const struct gmm_operators *operators);

/*
 * Sets *@out to an array that has, for each node, the operator whose memory bounds its pointers, or
 * NULL. Each node's @original must be set. The caller frees the array.
 */
int operators_assign(const struct gmm_operators *operators, const struct foreign *foreign,
		     const struct gmm_operator ***out);

/* Whether a kernel of @call may use this address. */
bool operators_may_access(const struct gmm_operators *operators, const struct gmm_operator *call,
			  uint64_t addr);

#endif /* GRAPH_IMPORT_OPERATORS_H */
