/* SPDX-License-Identifier: MIT */
/* Which tensors the cast of a whole checkpoint leaves as they are. */
#ifndef CHECKPOINT_CAST_EXEMPT_H
#define CHECKPOINT_CAST_EXEMPT_H

#include "checkpoint/checkpoint.h"

/* Comes once all entries are listed. */
void exempt_note_views(struct gmm_checkpoint *checkpoint);

/* What gmm_load_opts.dtype, which is @wanted, makes of @entry. Takes constant time. */
uint32_t dtype_loaded_as(const struct gmm_checkpoint *checkpoint, const struct entry *entry,
			 uint32_t wanted);

#endif /* CHECKPOINT_CAST_EXEMPT_H */
