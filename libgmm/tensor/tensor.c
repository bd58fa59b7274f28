// SPDX-License-Identifier: MIT
/* The geometry of a tensor: its size, extent and strides, and their validation. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "core/error.h"
#include "tensor/tensor.h"

int tensor_shape_bytes(uint32_t dtype, size_t ndim, const int64_t *shape, uint64_t *bytes)
{
	uint64_t size = 1;

	if (dtype_check(dtype))
		return -EINVAL;
	for (size_t i = 0; i < ndim; i++) {
		if (shape[i] < 0)
			return fail(-EINVAL, "its shape has a negative size");
		if (__builtin_mul_overflow(size, shape[i], &size))
			return fail(-EINVAL, "its shape overflows 64 bits");
	}
	if (__builtin_mul_overflow(size, gmm_dtype_bits(dtype), &size))
		return fail(-EINVAL, "its shape overflows 64 bits");
	if (size % 8)
		return fail(-EINVAL, "its %s elements do not fill whole bytes",
			    gmm_dtype_name(dtype));
	*bytes = size / 8;
	return 0;
}

uint64_t gmm_tensor_count(const struct gmm_tensor *tensor)
{
	uint64_t count = 1;

	for (uint32_t i = 0; i < min_u64(tensor->ndim, GMM_MAX_DIMS); i++)
		count *= tensor->shape[i];
	return count;
}

bool tensor_is_dense(const struct gmm_tensor *tensor)
{
	int64_t stride = 1;

	if (!gmm_tensor_count(tensor))
		return true;
	for (uint32_t i = tensor->ndim; i--;) {
		if (tensor->shape[i] > 1 && tensor->strides[i] != stride)
			return false;
		stride *= tensor->shape[i];
	}
	return true;
}

static int check_rank(uint32_t ndim)
{
	if (ndim > GMM_MAX_DIMS)
		return fail(-EINVAL, "it has %u dimensions; the limit is %d", ndim, GMM_MAX_DIMS);
	return 0;
}

int tensor_extent(const struct gmm_tensor *tensor, uint64_t *extent)
{
	uint64_t width, step;
	int ret;

	if (!tensor)
		return fail(-EINVAL, "the tensor is NULL");
	ret = check_rank(tensor->ndim);
	if (!ret)
		ret = tensor_shape_bytes(tensor->dtype, tensor->ndim, tensor->shape, extent);
	if (ret || tensor_is_dense(tensor))
		return ret;

	width = gmm_dtype_bits(tensor->dtype) / 8;
	if (!width)
		return fail(-EINVAL, "a tensor of %s must be dense", gmm_dtype_name(tensor->dtype));
	*extent = width;
	for (uint32_t i = 0; i < tensor->ndim; i++) {
		if (tensor->shape[i] > 1 && tensor->strides[i] < 0)
			return fail(-EINVAL, "it has a negative stride");
		if (__builtin_mul_overflow((tensor->shape[i] - 1) * width, tensor->strides[i],
					   &step) ||
		    __builtin_add_overflow(*extent, step, extent))
			return fail(-EINVAL, "its strides overflow 64 bits");
	}
	return 0;
}

int tensor_dense_extent(const struct gmm_tensor *tensor, uint64_t *extent)
{
	int ret = tensor_extent(tensor, extent);

	if (!ret && !tensor_is_dense(tensor))
		return fail(-EOPNOTSUPP, "%s is not dense", layout_of(tensor));
	return ret;
}

bool tensor_same_shape(const struct gmm_tensor *a, const struct gmm_tensor *b)
{
	return a->ndim == b->ndim && !memcmp(a->shape, b->shape, a->ndim * sizeof(*a->shape));
}

bool tensor_same_layout(const struct gmm_tensor *a, const struct gmm_tensor *b)
{
	if (a->dtype != b->dtype || !tensor_same_shape(a, b))
		return false;
	for (uint32_t i = 0; i < a->ndim; i++)
		if (a->shape[i] > 1 && a->strides[i] != b->strides[i])
			return !gmm_tensor_count(a);
	return true;
}

/* To be safe, each stride must be larger than the extent of all dimensions with smaller ones. */
bool tensor_overlaps_itself(const struct gmm_tensor *tensor)
{
	for (uint32_t i = 0; i < tensor->ndim && gmm_tensor_count(tensor); i++) {
		uint64_t reach = 0;

		if (tensor->shape[i] < 2)
			continue;
		for (uint32_t j = 0; j < tensor->ndim; j++)
			if (j != i && tensor->shape[j] > 1 &&
			    tensor->strides[j] <= tensor->strides[i])
				reach += (uint64_t)(tensor->shape[j] - 1) * tensor->strides[j];
		if ((uint64_t)tensor->strides[i] <= reach)
			return true;
	}
	return false;
}

static char *print_dims(char *at, const char *title, uint32_t ndim, const int64_t *dims)
{
	at += sprintf(at, "%s[", title);
	for (uint32_t i = 0; i < ndim; i++)
		at += sprintf(at, "%s%" PRId64, i ? ", " : "", dims[i]);
	return at + sprintf(at, "]");
}

const char *tensor_layout(const struct gmm_tensor *tensor, char buf[LAYOUT_MAX])
{
	char *at = print_dims(buf, gmm_dtype_name(tensor->dtype), tensor->ndim, tensor->shape);

	if (!tensor_is_dense(tensor))
		print_dims(at, " with strides ", tensor->ndim, tensor->strides);
	return buf;
}

static int init_dense(struct gmm_tensor *tensor, uint32_t dtype, uint32_t ndim,
		      const int64_t *shape, uint64_t *bytes)
{
	int64_t stride = 1;
	int ret;

	if (ndim && !shape)
		return fail(-EINVAL, "the shape is NULL");
	ret = check_rank(ndim);
	if (!ret)
		ret = tensor_shape_bytes(dtype, ndim, shape, bytes);
	if (ret)
		return fail_in(ret, "cannot describe the tensor");

	*tensor = (struct gmm_tensor){ .dtype = dtype, .ndim = ndim };
	for (uint32_t i = ndim; i--;) {
		tensor->shape[i] = shape[i];
		tensor->strides[i] = stride;
		/* Only an empty tensor can overflow here, and its strides do not matter. */
		if (__builtin_mul_overflow(stride, shape[i], &stride))
			stride = 0;
	}
	return 0;
}

/* Fills in a copy, as gmm_tensor_alloc() does, since @shape may point into *@out. */
int gmm_tensor_init(struct gmm_tensor *out, gmm_id id, uint32_t dtype, uint32_t ndim,
		    const int64_t *shape)
{
	struct gmm_tensor tensor;
	uint64_t bytes;
	int ret = out ? init_dense(&tensor, dtype, ndim, shape, &bytes) : fail_null();

	if (ret)
		return ret;
	tensor.id = id;
	*out = tensor;
	return 0;
}

int gmm_tensor_alloc(struct gmm *gmm, uint32_t dtype, uint32_t ndim, const int64_t *shape,
		     const struct gmm_alloc_opts *opts, struct gmm_tensor *out)
{
	struct gmm_tensor tensor;
	uint64_t bytes;
	int ret = out ? init_dense(&tensor, dtype, ndim, shape, &bytes) : fail_null();

	if (!ret)
		ret = gmm_alloc(gmm, bytes, opts, &tensor.id);
	if (!ret)
		*out = tensor;
	return ret;
}
