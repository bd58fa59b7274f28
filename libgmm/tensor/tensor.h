/* SPDX-License-Identifier: MIT */
/*
 * The geometry of tensors. Only tensor_extent() and tensor_dense_extent() validate a tensor; the
 * other functions that take one require that it has been validated.
 */
#ifndef TENSOR_TENSOR_H
#define TENSOR_TENSOR_H

#include <libgmm.h>

#include "tensor/dtype.h"

/* Computes the size of a dense tensor of any rank, by the rules of safetensors. */
int tensor_shape_bytes(uint32_t dtype, size_t ndim, const int64_t *shape, uint64_t *bytes);

/* Validates all but the id. Sets *@extent to the bytes from the first element to the last's end. */
int tensor_extent(const struct gmm_tensor *tensor, uint64_t *extent);
/* Like tensor_extent(), but returns -EOPNOTSUPP if the tensor is not dense. */
int tensor_dense_extent(const struct gmm_tensor *tensor, uint64_t *extent);

bool tensor_is_dense(const struct gmm_tensor *tensor);
bool tensor_same_shape(const struct gmm_tensor *a, const struct gmm_tensor *b);
/* Whether two elements of @tensor may share an address. */
bool tensor_overlaps_itself(const struct gmm_tensor *tensor);
/* Whether the dtypes, the shapes and the strides that matter are equal. */
bool tensor_same_layout(const struct gmm_tensor *a, const struct gmm_tensor *b);

/*
 * Hashes the bytes from a tensor's first element to its last, as the next operation on @stream
 * would see them. It waits for the stream, and is slow.
 */
int tensor_digest(struct gmm_stream *stream, const struct gmm_tensor *tensor, uint64_t *digest);

#define LAYOUT_MAX (32 + 2 * GMM_MAX_DIMS * 22)
/* Formats a tensor as "F32[2, 3]", followed by its strides unless it is dense. */
const char *tensor_layout(const struct gmm_tensor *tensor, char buf[LAYOUT_MAX]);
#define layout_of(tensor) tensor_layout(tensor, (char[LAYOUT_MAX]){})

/* Validates a caller's list. With @named, each tensor must have a name. */
int tensor_list_check(const struct gmm_list *list, bool named);
/* Prefixes the error message with the name of tensor @index, or with the index if it has none. */
void tensor_list_prefix_error(const struct gmm_list *list, size_t index);

#endif /* TENSOR_TENSOR_H */
