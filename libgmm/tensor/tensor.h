/* SPDX-License-Identifier: MIT */
#ifndef TENSOR_TENSOR_H
#define TENSOR_TENSOR_H

#include <stdbool.h>

#include <libgmm.h>

/* 0 if there is none. */
uint32_t dtype_from_name(const char *name);

enum dtype_kind {
	KIND_BOOL = 1,
	KIND_UNSIGNED,
	KIND_SIGNED,
	KIND_FLOAT,
	KIND_COMPLEX,
};

int dtype_check(uint32_t dtype);
/* These take a checked one. */
enum dtype_kind dtype_kind(uint32_t dtype);
/* Whether autocast casts a tensor of it, if that is in the right place. */
bool dtype_is_eligible(uint32_t dtype);

/* The bytes of a dense tensor of any rank, by the rules of safetensors. */
int shape_bytes(uint32_t dtype, size_t ndim, const int64_t *shape, uint64_t *bytes);

/* Checks all but the id, and gives the bytes from the first element to the end of the last. */
int tensor_extent(const struct gmm_tensor *tensor, uint64_t *extent);
/* The same, for a tensor that has to be dense. */
int tensor_dense_extent(const struct gmm_tensor *tensor, uint64_t *extent);

/* These take checked tensors. A layout is a dtype, a shape and the strides that matter. */
bool tensor_is_dense(const struct gmm_tensor *tensor);
bool same_shape(const struct gmm_tensor *a, const struct gmm_tensor *b);
/* Whether two of its elements may share an address. */
bool overlaps_itself(const struct gmm_tensor *tensor);
bool same_layout(const struct gmm_tensor *a, const struct gmm_tensor *b);

/* "F32[2, 3]", and the strides unless it is dense. */
#define LAYOUT_MAX (32 + 2 * GMM_MAX_DIMS * 22)
const char *tensor_layout(const struct gmm_tensor *tensor, char buf[LAYOUT_MAX]);
#define layout_of(tensor) tensor_layout(tensor, (char[LAYOUT_MAX]){})

/* With @named, each tensor must have a name. */
int list_check(const struct gmm_list *list, bool named);
/* Puts the name of one of its tensors, or else the index, in front of the message. */
void list_blame(const struct gmm_list *list, size_t index);

#endif /* TENSOR_TENSOR_H */
