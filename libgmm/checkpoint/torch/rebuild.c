// SPDX-License-Identifier: MIT
/* Interprets the calls with which a pickle asks PyTorch or NumPy to rebuild an array. */
#include <stdio.h>
#include <string.h>

#include "checkpoint/torch/torch_file.h"

#define UTILS "torch._utils"
#define ARGS_MAX 8
#define WRAPPERS_MAX 4

enum rebuild_kind {
	REBUILD_TENSOR, /* storage, offset, shape, strides, requires_grad, hooks, bits */
	REBUILD_TYPED, /* the same, with a dtype before the bits */
	REBUILD_PARAMETER, /* tensor, requires_grad, hooks, attributes */
	REBUILD_SUBCLASS, /* function, class, arguments, attributes */
	REBUILD_ON_DEVICE, /* tensor, dtype */
	REBUILD_UNSUPPORTED,
};

static const struct rebuilder {
	const char *module, *name;
	enum rebuild_kind kind;
	const char *what;
} rebuilders[] = {
	{ UTILS, "_rebuild_tensor_v2", REBUILD_TENSOR },
	{ UTILS, "_rebuild_tensor_v3", REBUILD_TYPED },
	{ UTILS, "_rebuild_tensor", REBUILD_TENSOR },
	{ UTILS, "_rebuild_parameter", REBUILD_PARAMETER },
	{ UTILS, "_rebuild_parameter_with_state", REBUILD_PARAMETER },
	{ "torch.nn.parameter", "Parameter", REBUILD_PARAMETER },
	{ "torch._tensor", "_rebuild_from_type_v2", REBUILD_SUBCLASS },
	{ "torch._tensor", "_rebuild_from_type", REBUILD_SUBCLASS },
	{ "torch.tensor", "_rebuild_from_type", REBUILD_SUBCLASS },
	{ UTILS, "_rebuild_device_tensor_from_cpu_tensor", REBUILD_ON_DEVICE },
#define UNSUPPORTED(module, name, what)                 \
	{                                               \
		module, name, REBUILD_UNSUPPORTED, what \
	}
	UNSUPPORTED(UTILS, "_rebuild_qtensor", "a quantised tensor"),
	UNSUPPORTED(UTILS, "_rebuild_sparse_tensor", "a sparse tensor"),
	UNSUPPORTED(UTILS, "_rebuild_sparse_csr_tensor", "a sparse tensor"),
	UNSUPPORTED(UTILS, "_rebuild_nested_tensor", "a nested tensor"),
	UNSUPPORTED(UTILS, "_rebuild_meta_tensor_no_storage", "a meta tensor"),
	UNSUPPORTED(UTILS, "_rebuild_wrapper_subclass", "a tensor subclass that wraps others"),
	UNSUPPORTED(UTILS, NULL, "a tensor of an unknown kind"),
	UNSUPPORTED("torch.nested._internal.nested_tensor", "_rebuild_njt", "a nested tensor"),
	UNSUPPORTED("torch.storage", "_load_from_bytes", "a storage inside the pickle"),
	UNSUPPORTED("numpy.core.multiarray", "_reconstruct", "a NumPy array"),
	UNSUPPORTED("numpy._core.multiarray", "_reconstruct", "a NumPy array"),
	UNSUPPORTED("numpy.core.numeric", "_frombuffer", "a NumPy array"),
	UNSUPPORTED("numpy._core.numeric", "_frombuffer", "a NumPy array"),
	UNSUPPORTED("numpy.ma.core", "_mareconstruct", "a NumPy array"),
};

static const struct rebuilder *find_rebuilder(const struct pickle *p,
					      const struct pickle_value *callable)
{
	for (size_t i = 0; i < ARRAY_SIZE(rebuilders); i++)
		if (pickle_is_global(p, callable, rebuilders[i].module, rebuilders[i].name))
			return &rebuilders[i];
	return NULL;
}

bool torch_is_array(const struct pickle *p, const struct pickle_value *value)
{
	if (value->type == PICKLE_PERSISTENT)
		return value->marked;
	return value->type == PICKLE_OBJECT && find_rebuilder(p, pickle_at(p, value->callable));
}

static int unsupported(struct torch_rebuilt *out, const char *what, const char *detail)
{
	snprintf(out->unsupported, sizeof(out->unsupported), "%s%.50s", what, detail);
	return 0;
}

static int read_sizes(const struct pickle *p, const struct pickle_value *sizes, int64_t *to,
		      uint32_t *count)
{
	struct pickle_value *inner;

	if (sizes->type == PICKLE_OBJECT &&
	    pickle_is_global(p, pickle_at(p, sizes->callable), "torch", "Size")) {
		pickle_unpack(p, pickle_at(p, sizes->args), &inner, 1);
		sizes = inner;
	}
	if (sizes->type != PICKLE_TUPLE && sizes->type != PICKLE_LIST)
		return fail(-EBADMSG, "its shape or its strides are not a tuple");
	if (sizes->count > TORCH_DIMS_MAX)
		return fail(-EBADMSG, "it has %u dimensions; the limit is %d", sizes->count,
			    TORCH_DIMS_MAX);
	*count = sizes->count;
	for (uint32_t cell = sizes->first; cell; to++) {
		const struct pickle_value *size = pickle_next(p, &cell);

		if (size->type != PICKLE_INT || size->integer < 0)
			return fail(-EBADMSG, "a size or a stride is not from 0 to 2^63 - 1");
		*to = size->integer;
	}
	return 0;
}

/* A tensor as PyTorch counts it: a pair of F4 is one element. */
struct torch_geometry {
	int64_t offset;
	uint32_t ndim;
	int64_t shape[TORCH_DIMS_MAX], strides[TORCH_DIMS_MAX];
};

/* Returns false on overflow. Even an empty tensor's other sizes must have a product. */
static bool measure(const struct torch_geometry *g, uint32_t width, struct torch_tensor *tensor)
{
	int64_t size = width, extent = width, start, step;
	bool empty = false;

	tensor->dense = true;
	for (uint32_t i = g->ndim; i--;) {
		empty |= !g->shape[i];
		if (g->shape[i] < 2)
			continue;
		tensor->dense &= g->strides[i] == size / width;
		if (__builtin_mul_overflow(size, g->shape[i], &size) ||
		    __builtin_mul_overflow(g->strides[i], (g->shape[i] - 1), &step) ||
		    __builtin_mul_overflow(step, width, &step) ||
		    __builtin_add_overflow(extent, step, &extent))
			return false;
	}
	if (size > INT64_MAX / 8 || __builtin_mul_overflow(g->offset, width, &start))
		return false;
	tensor->dense |= empty;
	tensor->size = empty ? 0 : size;
	tensor->start = empty ? 0 : start;
	tensor->end = empty ? 0 : tensor->start + extent;
	return true;
}

static int place_tensor(struct torch_file *file, const struct torch_storage_view *view,
			struct torch_geometry *g, struct torch_rebuilt *out)
{
	struct torch_tensor *tensor = &out->tensor;

	if (!view->type->dtype)
		return unsupported(out, "a tensor of torch.", view->type->name);
	*tensor = (struct torch_tensor){ .dtype = view->type->dtype,
					 .ndim = g->ndim,
					 .dims = file->dims.count,
					 .storage = view->storage };
	if (!measure(g, view->type->width, tensor))
		return fail(-EBADMSG, "its shape or its strides overflow 64 bits");
	if (tensor->end > view->size)
		return fail(-EBADMSG, "it reaches outside its storage");
	tensor->start += view->start;
	tensor->end += view->start;
	if (tensor->start % view->type->width)
		return fail(-EBADMSG, "it is not aligned to its elements");

	if (tensor->dtype == GMM_F4) {
		if (!tensor->dense || !g->ndim)
			return unsupported(out, "a strided or scalar tensor of torch.",
					   view->type->name);
		g->shape[g->ndim - 1] *= 2;
	}
	if (vec_reserve(&file->dims, file->dims.count + 2 * g->ndim + 1))
		return -ENOMEM;
	for (uint32_t i = 0; i < g->ndim; i++) {
		file->dims.at[tensor->dims + i] = g->shape[i];
		/* Any stride is right for a size of 1, and others multiply it by a width. */
		file->dims.at[tensor->dims + g->ndim + i] = min_u64(g->strides[i], INT64_MAX / 64);
	}
	file->dims.count += 2 * g->ndim;
	return 0;
}

static int rebuild_storage(struct torch_file *file, const struct pickle_value *storage,
			   struct torch_rebuilt *out)
{
	struct torch_geometry g = { .ndim = 1, .strides = { 1 } };
	struct torch_storage_view view;
	int ret = torch_view_storage(file, storage, &view);

	if (ret)
		return ret;
	g.shape[0] = view.size / view.type->width;
	return place_tensor(file, &view, &g, out);
}

/* PyTorch applies these lazily, so the stored values are not the tensor's. */
static bool has_math_bits(const struct pickle *p, const struct pickle_value *bits)
{
	if (bits->count > ARGS_MAX)
		return true;
	for (uint32_t cell = bits->first; cell;) {
		const struct pickle_value *set = (pickle_next(p, &cell), pickle_next(p, &cell));

		if (set->type != PICKLE_BOOL || set->integer)
			return true;
	}
	return false;
}

static int rebuild_tensor(struct torch_file *file, struct pickle_value *const *args, bool typed,
			  struct torch_rebuilt *out)
{
	const struct pickle *p = &file->pickle;
	struct torch_storage_view view;
	struct torch_geometry g = {};
	uint32_t nr_strides;
	int ret;

	if (args[0]->type == PICKLE_OBJECT)
		return unsupported(out, "a tensor whose storage is inside the pickle", "");
	ret = torch_view_storage(file, args[0], &view) ?: read_sizes(p, args[2], g.shape, &g.ndim);
	if (!ret)
		ret = read_sizes(p, args[3], g.strides, &nr_strides);
	if (ret)
		return ret;
	if (nr_strides != g.ndim || args[1]->type != PICKLE_INT || args[1]->integer < 0)
		return fail(-EBADMSG, "its strides or its offset are invalid");
	g.offset = args[1]->integer;
	if (typed && !(view.type = torch_dtype_of(p, args[6])))
		return unsupported(out, "a tensor of ",
				   torch_describe(p, args[6], (char[TORCH_TEXT_MAX]){}));
	if (has_math_bits(p, args[6 + typed]))
		return unsupported(out, "a tensor with its conjugate or negative bit set", "");
	return place_tensor(file, &view, &g, out);
}

static int check_converted(const struct pickle *p, const struct pickle_value *dtype,
			   struct torch_rebuilt *out)
{
	const struct torch_dtype *type = torch_dtype_of(p, dtype);

	if (*out->unsupported || (type && type->dtype == out->tensor.dtype))
		return 0;
	return unsupported(out, "a tensor that PyTorch converts to ",
			   torch_describe(p, dtype, (char[TORCH_TEXT_MAX]){}));
}

static int rebuild_call(struct torch_file *file, const struct pickle_value *callable,
			const struct pickle_value *tuple, unsigned int depth,
			struct torch_rebuilt *out);

/* NOLINTBEGIN(misc-no-recursion): the depth is at most WRAPPERS_MAX */
static int rebuild_object(struct torch_file *file, const struct pickle_value *object,
			  unsigned int depth, struct torch_rebuilt *out)
{
	const struct pickle *p = &file->pickle;
	int ret;

	if (object->type != PICKLE_OBJECT)
		return unsupported(out, "a tensor of an unknown kind", "");
	ret = rebuild_call(file, pickle_at(p, object->callable), pickle_at(p, object->args), depth,
			   out);
	/* Tensor.__setstate__() can replace the data. */
	if (!ret && !*out->unsupported && (object->state || object->count))
		return unsupported(out, "a tensor that the pickle changes afterwards", "");
	return ret;
}

static int rebuild_call(struct torch_file *file, const struct pickle_value *callable,
			const struct pickle_value *tuple, unsigned int depth,
			struct torch_rebuilt *out)
{
	const struct pickle *p = &file->pickle;
	const struct rebuilder *rebuilder = find_rebuilder(p, callable);
	struct pickle_value *args[ARGS_MAX];

	if (!rebuilder || depth > WRAPPERS_MAX)
		return unsupported(out, "a tensor of an unknown kind", "");
	pickle_unpack(p, tuple, args, ARGS_MAX);
	switch (rebuilder->kind) {
	case REBUILD_TENSOR:
	case REBUILD_TYPED:
		return rebuild_tensor(file, args, rebuilder->kind == REBUILD_TYPED, out);
	case REBUILD_ON_DEVICE:
		return rebuild_object(file, args[0], depth + 1, out) ?:
			       check_converted(p, args[1], out);
	case REBUILD_PARAMETER:
	case REBUILD_SUBCLASS:
		if (!out->attributes || !out->attributes->marked)
			out->attributes = args[3];
		if (rebuilder->kind == REBUILD_PARAMETER)
			return rebuild_object(file, args[0], depth + 1, out);
		return rebuild_call(file, args[0], args[2], depth + 1, out);
	default:
		return unsupported(out, rebuilder->what, "");
	}
}
/* NOLINTEND(misc-no-recursion) */

int torch_rebuild(struct torch_file *file, const struct pickle_value *array,
		  struct torch_rebuilt *out)
{
	*out = (struct torch_rebuilt){};
	if (array->type == PICKLE_PERSISTENT)
		return rebuild_storage(file, array, out);
	return rebuild_object(file, array, 0, out);
}
