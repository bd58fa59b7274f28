// SPDX-License-Identifier: MIT
/* Validates and queues operations: gmm_copy(), gmm_put(), gmm_fill() and gmm_launch(). */
#include <string.h>

#include "core/opts.h"
#include "stream/stream.h"
#include "tensor/ops.h"
#include "tensor/tensor.h"

static size_t nr_operands(const struct op_request *request)
{
	if (request->kind == OP_KERNEL)
		return request->kernel->nr_params;
	if (request->kind == OP_CAST)
		return align_up(request->nr_tensors, 2);
	return request->kind == OP_COPY ? 2 : 1;
}

size_t tensor_op_args_size(const struct op_request *request)
{
	uint64_t bytes;

	if (request->kind == OP_PUT && request->nr_tensors &&
	    !tensor_dense_extent(request->tensors, &bytes))
		return bytes <= GMM_PUT_MAX ? bytes : 0;
	if (request->kind == OP_KERNEL)
		return request->kernel->args_size;
	if (request->kind == OP_FILL && request->nr_tensors)
		return gmm_dtype_bits(request->tensors[0].dtype) / 8;
	return request->kind == OP_CAST ? sizeof(uint32_t) : 0;
}

static int set_operand(struct op *op, size_t index, const struct gmm_tensor *tensor)
{
	struct operand *operand = &op->operands[index];
	const struct gmm_param *param;
	int ret;

	operand->tensor = *tensor;
	operand->align = max_u64(1, gmm_dtype_bits(tensor->dtype) / 8);
	if (op->kind != OP_KERNEL) {
		operand->write = index % 2 == 0;
		ret = op->kind == OP_CAST ? tensor_extent(tensor, &operand->extent) :
					    tensor_dense_extent(tensor, &operand->extent);
		if (ret == -EOPNOTSUPP && op->kind == OP_COPY)
			error_append("; gmm_cast() copies between views in one place");
		return ret ? fail_in(ret, "the %s", operand->write ? "destination" : "source") : 0;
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

	if (op->kind == OP_FILL) {
		if (!op->args_size)
			return fail(-EOPNOTSUPP, "an element of %s is not a whole byte",
				    gmm_dtype_name(dst->dtype));
		if (!request->args)
			return fail(-EINVAL, "the element is NULL");
	} else if (op->kind == OP_PUT) {
		if (op->operands[0].extent > GMM_PUT_MAX)
			return fail(-EINVAL, "%s has more than %d bytes; adopt them, and copy",
				    layout_of(dst), GMM_PUT_MAX);
		if (op->args_size && !request->args)
			return fail(-EINVAL, "the bytes are NULL");
	} else if (!tensor_same_shape(dst, src) || dst->dtype != src->dtype) {
		return fail(-EINVAL, "the source is %s and the destination %s", layout_of(src),
			    layout_of(dst));
	}
	op->count = op->kind == OP_FILL ? gmm_tensor_count(dst) : op->operands[0].extent;
	return 0;
}

static int check_casts(const struct op *op)
{
	uint32_t flags;
	int ret;

	memcpy(&flags, op->args, sizeof(flags));
	ret = check_flags(flags, GMM_CAST_SATURATE);
	for (size_t i = 0; i < op->nr_operands && !ret; i += 2)
		ret = tensor_check_cast(&op->operands[i].tensor, &op->operands[i + 1].tensor);
	return ret;
}

int tensor_op_create(const struct op_request *request, struct op **out)
{
	struct op *op;
	int ret = 0;

	if (request->nr_tensors != nr_operands(request))
		return fail(-EINVAL, "it takes %zu tensors, not %zu", nr_operands(request),
			    request->nr_tensors);
	if (request->count > INT64_MAX)
		return fail(-EINVAL, "its count is 2^63 or more");

	op = op_alloc(request->kind, request->nr_tensors, tensor_op_args_size(request));
	if (!op)
		return no_memory();
	op->kernel = request->kernel;
	op->count = request->count;
	op->must_run = request->must_run;
	op->peer = request->peer;
	if (request->args)
		memcpy(op->args, request->args, op->args_size);

	for (size_t i = 0; i < op->nr_operands && !ret; i++)
		ret = set_operand(op, i, &request->tensors[i]);
	if (!ret && op->kind == OP_CAST)
		ret = check_casts(op);
	else if (!ret && op->kind != OP_KERNEL)
		ret = set_count(op, request);
	if (ret)
		free(op);
	else
		*out = op;
	return ret;
}

int tensor_op_queue(struct gmm_stream *stream, const struct op_request *request, int err)
{
	int ret = stream_check(stream);
	struct op *op = NULL;

	if (ret)
		return ret;
	if (!err && request->kernel && request->kernel->gmm != stream->gmm)
		err = fail(-EINVAL, "it belongs to another context");
	if (!err)
		err = tensor_op_create(request, &op);
	ret = stream_queue(stream, op, err);
	if (!ret)
		return 0;
	if (request->kernel)
		return fail_in(ret, "kernel \"%s\"", request->kernel->name);
	return fail_in(ret, "%s", op_name(request->kind));
}

int tensor_op_queue_pair(struct gmm_stream *stream, enum op_kind kind, const struct gmm_tensor *dst,
			 const struct gmm_tensor *src, const void *args, int err)
{
	if (err || !dst || !src)
		return tensor_op_queue(stream, &(struct op_request){ kind },
				       err ?: fail(-EINVAL, "a tensor is NULL"));
	return tensor_op_queue(
		stream, &(struct op_request){ kind, (struct gmm_tensor[]){ *dst, *src }, 2, args },
		0);
}

int gmm_copy(struct gmm_stream *stream, const struct gmm_tensor *dst, const struct gmm_tensor *src)
{
	return tensor_op_queue_pair(stream, OP_COPY, dst, src, NULL, 0);
}

int gmm_put(struct gmm_stream *stream, const struct gmm_tensor *dst, const void *bytes)
{
	return tensor_op_queue(stream, &(struct op_request){ OP_PUT, dst, 1, bytes },
			       dst ? 0 : fail_null());
}

int gmm_fill(struct gmm_stream *stream, const struct gmm_tensor *dst, const void *element)
{
	return tensor_op_queue(stream, &(struct op_request){ OP_FILL, dst, 1, element },
			       dst ? 0 : fail_null());
}

int gmm_capture_scratch(struct gmm_stream *stream, uint32_t place, uint32_t dtype, uint32_t ndim,
			const int64_t *shape, struct gmm_tensor *out)
{
	int ret = out ? stream_check(stream) : fail_null();
	struct gmm_tensor tensor;
	uint64_t bytes;

	if (!ret)
		ret = gmm_tensor_init(&tensor, 0, dtype, ndim, shape);
	if (!ret)
		ret = check_place(place) ?: tensor_extent(&tensor, &bytes);
	if (!ret)
		ret = capture_add_scratch(stream, place, bytes, &tensor.id);
	if (!ret)
		*out = tensor;
	return ret;
}

int gmm_launch(struct gmm_stream *stream, struct gmm_kernel *kernel, uint64_t count,
	       const void *args, const struct gmm_list *tensors)
{
	struct op_request request = { OP_KERNEL, .args = args, .kernel = kernel, .count = count };
	int err = kernel ? tensor_list_check(tensors, false) : fail_null();

	if (!err) {
		request.tensors = tensors->tensors;
		request.nr_tensors = tensors->count;
	}
	return tensor_op_queue(stream, &request, err);
}
