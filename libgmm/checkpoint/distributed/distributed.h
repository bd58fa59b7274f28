/* SPDX-License-Identifier: MIT */
/* Opens gmm's distributed checkpoints as whole tensors. */
#ifndef CHECKPOINT_DISTRIBUTED_H
#define CHECKPOINT_DISTRIBUTED_H

#include "checkpoint/shard.h"

/*
 * If @shard, whose header has been read, is a manifest, makes it the shard of all the checkpoint's
 * tensors. Otherwise leaves it as it is, as it does a manifest whose source has no siblings. The
 * caller closes it, also on failure.
 */
int distributed_expand(struct shard *shard);

#endif /* CHECKPOINT_DISTRIBUTED_H */
