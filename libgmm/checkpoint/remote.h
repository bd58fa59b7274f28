/* SPDX-License-Identifier: MIT */
/* Checkpoints at URLs. These name the URL in their errors, without its credentials. */
#ifndef CHECKPOINT_REMOTE_H
#define CHECKPOINT_REMOTE_H

#include "checkpoint/checkpoint.h"

bool remote_is_url(const char *path);
/* As checkpoint_locate(). */
int remote_locate(const char *url, const char *variant, char **out);
int remote_open(const char *url, struct gmm_checkpoint **out);

#endif /* CHECKPOINT_REMOTE_H */
