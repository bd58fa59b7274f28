/* SPDX-License-Identifier: MIT */
#ifndef TENSOR_DIGEST_H
#define TENSOR_DIGEST_H

#include <libgmm.h>

/*
 * Hashes a checked tensor's bytes, first element to last, as the next operation
 * on @stream would find them. It waits for that, and is slow.
 */
int tensor_digest(struct gmm_stream *stream, const struct gmm_tensor *tensor, uint64_t *digest);

#endif /* TENSOR_DIGEST_H */
