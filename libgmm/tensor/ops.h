/* SPDX-License-Identifier: MIT */
/*
 * Validation of operations, apart from the checks that depend on the storage that an id names. It
 * applies both to a caller's operations and to those in a graph file.
 */
#ifndef TENSOR_OPS_H
#define TENSOR_OPS_H

#include "stream/op.h"

struct op_request {
	enum op_kind kind;
	const struct gmm_tensor *tensors; /* in the order of struct op's operands */
	size_t nr_tensors;
	const void *args; /* tensor_op_args_size() bytes; a kernel's may be NULL */
	struct gmm_kernel *kernel;
	uint64_t count; /* for a kernel */
	bool must_run;
	struct peer_copy peer;
};

size_t tensor_op_args_size(const struct op_request *request);
/* Validates @request and allocates its struct op, which the caller frees. */
int tensor_op_create(const struct op_request *request, struct op **out);
/*
 * Validates and queues @request, unless @err is set. Any failure is reported to the stream too,
 * because a capture must not continue without the operation.
 */
int tensor_op_queue(struct gmm_stream *stream, const struct op_request *request, int err);

/* Queues an operation on a destination and a source, as tensor_op_queue() does. */
int tensor_op_queue_pair(struct gmm_stream *stream, enum op_kind kind, const struct gmm_tensor *dst,
			 const struct gmm_tensor *src, const void *args, int err);

int tensor_read_cast_opts(const struct gmm_cast_opts *opts, uint32_t *flags);
/* Returns -EOPNOTSUPP if there is no cast between these dtypes. */
int tensor_check_cast_dtypes(uint32_t to, uint32_t from);
int tensor_check_cast(const struct gmm_tensor *dst, const struct gmm_tensor *src);

#endif /* TENSOR_OPS_H */
