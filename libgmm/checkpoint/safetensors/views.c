// SPDX-License-Identifier: MIT
/* Reads the views of a file: the tensors that are stored only as part of another. */
#include <string.h>

#include "checkpoint/shard.h"
#include "tensor/tensor.h"

static bool is_tie(const struct view *view)
{
	struct gmm_tensor whole;

	return !view->tensor.offset &&
	       !gmm_tensor_init(&whole, 0, view->base->dtype, view->base->ndim,
				view->base->shape) &&
	       same_layout(&whole, &view->tensor);
}

static int parse_view(struct shard *shard, struct view *view, json_t *json, json_int_t *offset)
{
	struct gmm_tensor *tensor = &view->tensor;
	json_t *shape, *strides;
	const char *of;

	if (json_array_size(json_object_get(json, "shape")) > GMM_MAX_DIMS)
		return fail(-EBADMSG, "a view has at most %d dimensions", GMM_MAX_DIMS);
	errno = 0;
	if (json_unpack(json, "{s:s, s:I, s:o, s:o}", "of", &of, "offset", offset, "shape", &shape,
			"strides", &strides) ||
	    json_array_size(strides) != json_array_size(shape) ||
	    !json_read_dims(shape, tensor->shape) || !json_read_dims(strides, tensor->strides))
		return errno == ENOMEM ?
			       no_memory() :
			       fail(-EBADMSG,
				    "it is not a tensor's name, an offset, a shape and strides");
	view->base = *names_slot(&shard->names, of);
	if (!view->base)
		return fail(-EBADMSG, "the file has no tensor \"%.200s\"", of);

	tensor->dtype = view->entry.dtype = view->base->dtype;
	tensor->ndim = view->entry.ndim = json_array_size(shape);
	return 0;
}

static int place_view(struct view *view, int64_t offset)
{
	struct gmm_tensor *tensor = &view->tensor;
	uint64_t extent, room = entry_bytes(view->base);

	if (tensor_extent(tensor, &extent) ||
	    shape_bytes(tensor->dtype, tensor->ndim, tensor->shape, &view->entry.end))
		return -EBADMSG;
	if (shape_bytes(tensor->dtype, 1, &offset, &tensor->offset) || tensor->offset > room ||
	    extent > room - tensor->offset)
		return fail(-EBADMSG, "it reaches outside \"%.200s\"", view->base->name);
	view->tied = is_tie(view);
	return 0;
}

int view_tie(struct view *view, const struct entry *base)
{
	view->entry = (struct entry){
		view->entry.name,	  view->tensor.shape,	      base->dtype, base->ndim,
		.end = entry_bytes(base), .shard = view->entry.shard, .view = view
	};
	view->base = base;
	view->tied = true;
	return gmm_tensor_init(&view->tensor, 0, base->dtype, base->ndim, base->shape) ? -EBADMSG :
											 0;
}

static bool is_shape(const json_t *json, uint32_t ndim, const int64_t *shape)
{
	bool same = json_is_array(json) && json_array_size(json) == ndim;

	for (uint32_t i = 0; same && i < ndim; i++)
		same = json_integer_value(json_array_get(json, i)) == shape[i];
	return same;
}

/* A tie follows its base into any shape. Another view needs the shape that it was made for. */
static int recover_view(struct view *view, int64_t offset, const json_t *base_shapes)
{
	const json_t *was = json_object_get(base_shapes, view->base->name);
	const struct gmm_tensor *tensor = &view->tensor;
	uint64_t extent;
	int ret;

	if (!offset && is_shape(was, tensor->ndim, tensor->shape) &&
	    !tensor_extent(tensor, &extent) && tensor_is_dense(tensor))
		return view_tie(view, view->base);
	ret = place_view(view, offset);
	if (!ret && !is_shape(was, view->base->ndim, view->base->shape) && (was || !view->tied))
		return -EBADMSG;
	return ret;
}

static int read_all(struct shard *shard, bool rewritten, const json_t *base_shapes)
{
	int ret = shard_parse_value(shard, VIEWS_KEY, &shard->view_names);
	const char *name;
	json_t *json;

	if (!ret && shard->view_names)
		ret = vec_reserve(&shard->views, json_object_size(shard->view_names));
	if (ret)
		return ret;
	json_object_foreach(shard->view_names, name, json) {
		struct view *view = &shard->views.at[shard->views.count];
		json_int_t offset = 0;

		*view = (struct view){ { name, view->tensor.shape, .shard = shard, .view = view } };
		ret = *names_slot(&shard->names, name) ? fail(-EBADMSG, "a tensor has that name") :
							 parse_view(shard, view, json, &offset);
		if (!ret)
			ret = rewritten ? recover_view(view, offset, base_shapes) :
					  place_view(view, offset);
		if (!ret)
			shard->views.count++;
		else if (!rewritten || ret != -EBADMSG)
			return fail_in(ret, "view \"%.200s\" in " VIEWS_KEY, name);
	}
	return 0;
}

int views_read(struct shard *shard)
{
	return read_all(shard, false, NULL);
}

int views_recover(struct shard *shard)
{
	json_t *base_shapes;
	int ret = shard_parse_value(shard, BASE_SHAPES_KEY, &base_shapes);

	if (!ret)
		ret = read_all(shard, true, base_shapes);
	json_decref(base_shapes);
	return ret == -EBADMSG ? 0 : ret;
}
