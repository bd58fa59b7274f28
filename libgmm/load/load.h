/* SPDX-License-Identifier: MIT */
#ifndef LOAD_LOAD_H
#define LOAD_LOAD_H

#include "context/context.h"

/*
 * As gmm_checkpoint_load(), with @opts from load_begin(). With @prefault, mapped data is faulted
 * in even if it has no checksums to verify.
 */
int load_tensors(struct gmm *gmm, const struct gmm_checkpoint *checkpoint,
		 const struct gmm_load_opts *opts, bool prefault, struct gmm_list **out);

/* For gmm_close(). Closes each struct gmm_loader that is still open. */
void load_close_loaders(struct gmm *gmm);

#endif /* LOAD_LOAD_H */
