/* SPDX-License-Identifier: MIT */
/*
 * The rules of each operation, apart from those that depend on what an id stands
 * for. Operations from a caller and from a graph file both come through here.
 */
#ifndef TENSOR_OPS_H
#define TENSOR_OPS_H

#include "stream/op.h"

struct op_request {
	enum op_kind kind;
	const struct gmm_tensor *tensors; /* in the order of struct op's operands */
	size_t nr_tensors;
	const void *args; /* op_args_size() bytes; a kernel's may be NULL */
	struct gmm_kernel *kernel;
	uint64_t count; /* a kernel's */
	bool must_run;
};

size_t op_args_size(const struct op_request *request);
int op_make(const struct op_request *request, struct op **out);
/* The stream hears of a failure (@err) too, because a capture must not go on without it. */
int op_queue(struct gmm_stream *stream, const struct op_request *request, int err);

static inline int pair_up(struct gmm_tensor pair[2], const struct gmm_tensor *dst,
			  const struct gmm_tensor *src)
{
	if (!dst || !src)
		return fail(-EINVAL, "a tensor is NULL");
	pair[0] = *dst;
	pair[1] = *src;
	return 0;
}

int cast_read_opts(const struct gmm_cast_opts *opts, uint32_t *flags);
int cast_check_offered(uint32_t to, uint32_t from);
int cast_check_pair(const struct gmm_tensor *dst, const struct gmm_tensor *src);

#endif /* TENSOR_OPS_H */
