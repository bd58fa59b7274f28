/* SPDX-License-Identifier: MIT */
/*
 * A framework leaves bytes of its kernels' arguments unset, and the stack has old pointers there.
 * If it says what each of its calls was given, those leftovers can be told from real pointers.
 */
#ifndef GRAPH_IMPORT_OPERATORS_H
#define GRAPH_IMPORT_OPERATORS_H

#include <libgmm/import.h>

#include "device/foreign.h"

/* @operators may be NULL. */
int operators_check(const struct gmm_operators *operators);

/*
 * Sets *@out to an array that has, for each node, the operator whose memory bounds its pointers,
 * or NULL. The nodes must have their originals. The caller frees the array.
 */
int operators_assign(const struct gmm_operators *operators, const struct foreign *foreign,
		     const struct gmm_operator ***out);

/* Whether a kernel of @call may use this address. */
bool operator_reaches(const struct gmm_operators *operators, const struct gmm_operator *call,
		      uint64_t addr);

#endif /* GRAPH_IMPORT_OPERATORS_H */
