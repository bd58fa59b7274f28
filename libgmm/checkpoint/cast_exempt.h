/* SPDX-License-Identifier: MIT */
/* Which tensors the cast of a whole checkpoint leaves as they are. */
#ifndef CHECKPOINT_CAST_EXEMPT_H
#define CHECKPOINT_CAST_EXEMPT_H

#include "checkpoint/checkpoint.h"

/* Sets each entry's @view_roles. All entries must be listed. */
void cast_exempt_note_views(struct gmm_checkpoint *checkpoint);

/* Returns the dtype of @entry in a load whose gmm_load_opts.dtype is @wanted, in constant time. */
uint32_t cast_exempt_dtype(const struct gmm_checkpoint *checkpoint, const struct entry *entry,
			   uint32_t wanted);

#endif /* CHECKPOINT_CAST_EXEMPT_H */
