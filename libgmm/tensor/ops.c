// SPDX-License-Identifier: MIT
#include <string.h>

#include "core/opts.h"
#include "device/convert.h"
#include "storage/stream.h"
#include "tensor/ops.h"
#include "tensor/tensor.h"

static size_t nr_operands(const struct op_request *request)
{
	if (request->kind == COMMAND_KERNEL)
		return request->kernel->nr_params;
	return request->kind == COMMAND_FILL ? 1 : 2;
}

size_t op_args_size(const struct op_request *request)
{
	if (request->kind == COMMAND_KERNEL)
		return request->kernel->args_size;
	if (request->kind == COMMAND_FILL && request->nr_tensors)
		return gmm_dtype_bits(request->tensors[0].dtype) / 8;
	return 0;
}

static int set_operand(struct op *op, size_t index, const struct gmm_tensor *tensor)
{
	struct operand *operand = &op->operands[index];
	const struct gmm_param *param;
	int ret;

	operand->tensor = *tensor;
	operand->align = max_u64(1, gmm_dtype_bits(tensor->dtype) / 8);
	if (op->kind != COMMAND_KERNEL) {
		operand->write = !index;
		ret = tensor_dense_extent(tensor, &operand->extent);
		return ret ? fail_in(ret, "the %s", index ? "source" : "destination") : 0;
	}

	param = &op->kernel->params[index];
	operand->write = param->access == GMM_WRITE;
	memset((char *)op->args + param->offset, 0, sizeof(void *));
	ret = tensor_extent(tensor, &operand->extent);
	if (!ret && param->dtype && param->dtype != tensor->dtype)
		ret = fail(-EINVAL, "it is %s, and the kernel takes %s",
			   gmm_dtype_name(tensor->dtype), gmm_dtype_name(param->dtype));
	return ret ? fail_in(ret, "tensor %zu", index) : 0;
}

static int set_count(struct op *op, const struct op_request *request)
{
	const struct gmm_tensor *dst = &request->tensors[0], *src = &request->tensors[1];

	if (op->kind == COMMAND_FILL) {
		if (!op->args_size)
			return fail(-EOPNOTSUPP, "an element of %s is not a whole byte",
				    gmm_dtype_name(dst->dtype));
		if (!request->args)
			return fail(-EINVAL, "the element is NULL");
	} else if (!same_shape(dst, src) ||
		   (op->kind == COMMAND_COPY && dst->dtype != src->dtype)) {
		return fail(-EINVAL, "the source is %s and the destination %s", layout_of(src),
			    layout_of(dst));
	} else if (op->kind == COMMAND_CAST &&
		   (dst->dtype != GMM_BF16 || !casts_to_bf16(src->dtype))) {
		return fail(-EOPNOTSUPP, "%s to %s is not offered", gmm_dtype_name(src->dtype),
			    gmm_dtype_name(dst->dtype));
	}
	op->count = op->kind == COMMAND_COPY ? op->operands[0].extent : gmm_tensor_count(dst);
	return 0;
}

int op_make(const struct op_request *request, struct op **out)
{
	struct op *op;
	int ret = 0;

	if (request->nr_tensors != nr_operands(request))
		return fail(-EINVAL, "it takes %zu tensors, not %zu", nr_operands(request),
			    request->nr_tensors);
	if (request->count > INT64_MAX)
		return fail(-EINVAL, "its count is 2^63 or more");

	op = op_alloc(request->kind, request->nr_tensors, op_args_size(request));
	if (!op)
		return no_memory();
	op->kernel = request->kernel;
	op->count = request->count;
	if (request->args)
		memcpy(op->args, request->args, op->args_size);

	for (size_t i = 0; i < op->nr_operands && !ret; i++)
		ret = set_operand(op, i, &request->tensors[i]);
	if (!ret && op->kind != COMMAND_KERNEL)
		ret = set_count(op, request);
	if (ret)
		free(op);
	else
		*out = op;
	return ret;
}

/*
 * The stream hears of a failure (@err) too, because a capture must not go on
 * without the operation.
 */
static int queue(struct gmm_stream *stream, const struct op_request *request, int err)
{
	int ret = stream_check(stream);
	struct op *op = NULL;

	if (ret)
		return ret;
	if (!err && request->kernel && request->kernel->gmm != stream->gmm)
		err = fail(-EINVAL, "it belongs to another context");
	if (!err)
		err = op_make(request, &op);
	ret = stream_queue(stream, op, err);
	if (!ret)
		return 0;
	if (request->kernel)
		return fail_in(ret, "kernel \"%s\"", request->kernel->name);
	return fail_in(ret, "%s", op_name(request->kind));
}

static int queue_pair(struct gmm_stream *stream, enum command_kind kind,
		      const struct gmm_tensor *dst, const struct gmm_tensor *src, int err)
{
	struct gmm_tensor tensors[2] = {};

	if (dst && src) {
		tensors[0] = *dst;
		tensors[1] = *src;
	} else {
		err = fail(-EINVAL, "a tensor is NULL");
	}
	return queue(stream, &(struct op_request){ kind, tensors, 2 }, err);
}

int gmm_copy(struct gmm_stream *stream, const struct gmm_tensor *dst, const struct gmm_tensor *src)
{
	return queue_pair(stream, COMMAND_COPY, dst, src, 0);
}

int gmm_cast(struct gmm_stream *stream, const struct gmm_tensor *dst, const struct gmm_tensor *src,
	     const struct gmm_cast_opts *theirs)
{
	struct gmm_cast_opts opts = {};

	return queue_pair(stream, COMMAND_CAST, dst, src, opts_read(&opts, theirs));
}

int gmm_fill(struct gmm_stream *stream, const struct gmm_tensor *dst, const void *element)
{
	return queue(stream, &(struct op_request){ COMMAND_FILL, dst, 1, element },
		     dst ? 0 : fail_null());
}

int gmm_launch(struct gmm_stream *stream, struct gmm_kernel *kernel, uint64_t count,
	       const void *args, const struct gmm_list *tensors)
{
	struct op_request request = { COMMAND_KERNEL, .args = args, .kernel = kernel,
				      .count = count };
	int err = kernel ? list_check(tensors, false) : fail_null();

	if (!err) {
		request.tensors = tensors->tensors;
		request.nr_tensors = tensors->count;
	}
	return queue(stream, &request, err);
}
