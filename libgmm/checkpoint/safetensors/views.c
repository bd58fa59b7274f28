// SPDX-License-Identifier: MIT
/* Reads the views of a file: the tensors that are stored only as part of another. */
#include "checkpoint/safetensors/parse.h"
#include "tensor/tensor.h"

static bool is_tie(const struct view *view)
{
	struct gmm_tensor whole;

	return !view->tensor.offset &&
	       !gmm_tensor_init(&whole, 0, view->base->dtype, view->base->ndim,
				view->base->shape) &&
	       tensor_same_layout(&whole, &view->tensor);
}

static int parse_view(struct shard *shard, struct view *view, const char *json, int64_t *offset)
{
	enum {
		OF,
		SHAPE,
		STRIDES,
		OFFSET
	};
	static const char *const fields[] = { "of", "shape", "strides", "offset", NULL };
	struct tokenizer t = { json, .strict = true };
	struct gmm_tensor *tensor = &view->tensor;
	ssize_t ndim = -1, nr_strides = -1;
	uint64_t start = UINT64_MAX;
	const char *of = NULL;
	struct token value;

	for (size_t i = 0; *json == '{' && tokenizer_next(&t, '}', i); i++) {
		size_t field = safetensors_parse_field(&t, fields);

		if (field == OF)
			of = safetensors_parse_name(&t);
		else if (field == SHAPE)
			ndim = safetensors_parse_sizes(&t, tensor->shape, GMM_MAX_DIMS);
		else if (field == STRIDES)
			nr_strides = safetensors_parse_sizes(&t, tensor->strides, GMM_MAX_DIMS);
		else if (tokenizer_take(&t, &value) && field == OFFSET &&
			 !tokenizer_u64(&value, &start))
			start = UINT64_MAX;
	}
	if (ndim > GMM_MAX_DIMS)
		return fail(-EBADMSG, "a view has at most %d dimensions", GMM_MAX_DIMS);
	if (!of || start > INT64_MAX || ndim < 0 || nr_strides != ndim)
		return fail(-EBADMSG, "it is not a tensor's name, an offset, a shape and strides");
	*offset = (int64_t)start;
	view->base = *entry_table_slot(&shard->names, of);
	if (!view->base)
		return fail(-EBADMSG, "the file has no tensor \"%.200s\"", of);

	tensor->dtype = view->entry.dtype = view->base->dtype;
	tensor->ndim = view->entry.ndim = ndim;
	return 0;
}

static int place_view(struct view *view, int64_t offset)
{
	struct gmm_tensor *tensor = &view->tensor;
	uint64_t extent, room = view->base->size;

	if (tensor_extent(tensor, &extent) ||
	    tensor_shape_bytes(tensor->dtype, tensor->ndim, tensor->shape, &view->entry.size))
		return -EBADMSG;
	if (tensor_shape_bytes(tensor->dtype, 1, &offset, &tensor->offset) ||
	    tensor->offset > room || extent > room - tensor->offset)
		return fail(-EBADMSG, "it reaches outside \"%.200s\"", view->base->name);
	view->tied = is_tie(view);
	return 0;
}

static bool is_shape(const struct metadata_pair *json, uint32_t ndim, const int64_t *shape)
{
	struct tokenizer t = { json ? json->value : "", .strict = true };
	struct token token;
	uint64_t size;
	uint32_t i = 0;

	for (; json && *json->value == '[' && tokenizer_next(&t, ']', i); i++)
		if (i == ndim || !tokenizer_take(&t, &token) || !tokenizer_u64(&token, &size) ||
		    size != (uint64_t)shape[i])
			return false;
	return json && *json->value == '[' && i == ndim;
}

/* A tied tensor follows its base into any shape. Other views need the base's original shape. */
static int recover_view(struct view *view, int64_t offset, const struct metadata *base_shapes)
{
	const struct metadata_pair *was = metadata_find(base_shapes, view->base->name);
	const struct gmm_tensor *tensor = &view->tensor;
	uint64_t extent;
	int ret;

	if (!offset && is_shape(was, tensor->ndim, tensor->shape) &&
	    !tensor_extent(tensor, &extent) && tensor_is_dense(tensor))
		return entry_tie(view, view->base);
	ret = place_view(view, offset);
	if (!ret && !is_shape(was, view->base->ndim, view->base->shape) && (was || !view->tied))
		return -EBADMSG;
	return ret;
}

static int add_view(struct shard *shard, const struct metadata_pair *json,
		    const struct metadata *base_shapes)
{
	struct view view = { { json->key, .shard = shard } };
	int64_t offset = 0;
	int ret = *entry_table_slot(&shard->names, json->key) ?
			  fail(-EBADMSG, "a tensor has that name") :
			  parse_view(shard, &view, json->value, &offset);

	if (!ret)
		ret = base_shapes ? recover_view(&view, offset, base_shapes) :
				    place_view(&view, offset);
	return ret ? ret : vec_push(&shard->views, view);
}

int safetensors_read_views(struct shard *shard, bool rewritten)
{
	struct header_text *text = shard->format_data;
	struct metadata views = {}, shapes = {};
	char *shapes_text = NULL;
	int ret = safetensors_parse_value(shard, VIEWS_KEY, false, &text->views, &views);

	if (!ret && rewritten)
		ret = safetensors_parse_value(shard, BASE_SHAPES_KEY, false, &shapes_text, &shapes);
	for (size_t i = 0; !ret && i < views.pairs.count; i++) {
		ret = add_view(shard, &views.pairs.at[i], rewritten ? &shapes : NULL);
		if (rewritten && ret == -EBADMSG)
			ret = 0;
		if (ret)
			error_prefix("view \"%.200s\" in " VIEWS_KEY, views.pairs.at[i].key);
	}
	/* A view points into itself, and has only now stopped moving. */
	for (size_t i = 0; i < shard->views.count; i++) {
		shard->views.at[i].entry.shape = shard->views.at[i].tensor.shape;
		shard->views.at[i].entry.view = &shard->views.at[i];
	}
	metadata_clear(&views);
	metadata_clear(&shapes);
	free(shapes_text);
	return rewritten && ret == -EBADMSG ? 0 : ret;
}
