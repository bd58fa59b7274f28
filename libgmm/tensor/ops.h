/* SPDX-License-Identifier: MIT */
/*
 * The rules of each operation, apart from those that depend on what an id stands
 * for. Operations from a caller and from a graph file both come through here.
 */
#ifndef TENSOR_OPS_H
#define TENSOR_OPS_H

#include "storage/op.h"

struct op_request {
	enum command_kind kind;
	const struct gmm_tensor *tensors; /* in the order of struct op's operands */
	size_t nr_tensors;
	const void *args; /* op_args_size() bytes; a kernel's may be NULL */
	struct gmm_kernel *kernel;
	uint64_t count; /* a kernel's */
};

size_t op_args_size(const struct op_request *request);
int op_make(const struct op_request *request, struct op **out);

#endif /* TENSOR_OPS_H */
