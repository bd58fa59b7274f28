/* SPDX-License-Identifier: MIT */
/* Opens a diffusers pipeline as one checkpoint, whose tensors are named COMPONENT.NAME. */
#ifndef CHECKPOINT_COMPONENTS_H
#define CHECKPOINT_COMPONENTS_H

#include "checkpoint/checkpoint.h"

/* Whether @path is model_index.json; or model_index.VARIANT.json, which need not exist. */
bool components_is_pipeline(const char *path);
/* Fills a checkpoint that has only such a path. The caller closes it, also on failure. */
int components_open(struct gmm_checkpoint *pipeline);
void components_close(struct gmm_checkpoint *pipeline);

#endif /* CHECKPOINT_COMPONENTS_H */
