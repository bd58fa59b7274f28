/* SPDX-License-Identifier: MIT */
#ifndef TENSOR_DTYPE_H
#define TENSOR_DTYPE_H

#include <stdbool.h>
#include <stdint.h>

enum dtype_kind {
	KIND_BOOL = 1,
	KIND_UNSIGNED,
	KIND_SIGNED,
	KIND_FLOAT,
	KIND_COMPLEX,
};

/* Returns 0 if no dtype has this name. */
uint32_t dtype_from_name(const char *name);
int dtype_check(uint32_t dtype);
/* @dtype must be valid. */
enum dtype_kind dtype_kind(uint32_t dtype);
/* Whether autocast casts a tensor of the valid @dtype, provided that it is in the right place. */
bool dtype_is_eligible(uint32_t dtype);
bool dtype_is_cast_target(uint32_t dtype);

#endif /* TENSOR_DTYPE_H */
