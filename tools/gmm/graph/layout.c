// SPDX-License-Identifier: MIT
#include "graph.h"

int64_t layout_span(const struct gmm_tensor *layout)
{
	int64_t elements = 1;

	if (!gmm_tensor_count(layout))
		return 0;
	for (uint32_t i = 0; i < layout->ndim; i++)
		elements += (layout->shape[i] - 1) * layout->strides[i];
	return elements * gmm_dtype_bits(layout->dtype) / 8;
}

bool layout_is_dense(const struct gmm_tensor *layout)
{
	int64_t stride = 1;

	if (!gmm_tensor_count(layout))
		return true;
	for (uint32_t i = layout->ndim; i--; stride *= layout->shape[i])
		if (layout->shape[i] > 1 && layout->strides[i] != stride)
			return false;
	return true;
}

static char *append_dims(char *end, const int64_t *dims, uint32_t ndim)
{
	end = stpcpy(end, " [");
	for (uint32_t i = 0; i < ndim; i++)
		end += sprintf(end, "%s%" PRId64, i ? ", " : "", dims[i]);
	return stpcpy(end, "]");
}

const char *layout_text(const struct gmm_tensor *layout, char buf[LAYOUT_TEXT_MAX])
{
	char *end = stpcpy(buf, gmm_dtype_name(layout->dtype));

	end = append_dims(end, layout->shape, layout->ndim);
	if (!layout_is_dense(layout))
		append_dims(stpcpy(end, " strides"), layout->strides, layout->ndim);
	return buf;
}

struct gmm_tensor *layout_from_json(const json_t *json, struct gmm_tensor *out)
{
	*out = (struct gmm_tensor){ .dtype = GMM_BOOL, .ndim = count_at(json, "shape") };
	while (strcmp(gmm_dtype_name(out->dtype), string_at(json, "dtype")) != 0)
		out->dtype++;
	for (uint32_t i = 0; i < out->ndim; i++) {
		out->shape[i] = json_integer_value(item_at(json, "shape", i));
		out->strides[i] = json_integer_value(item_at(json, "strides", i));
	}
	return out;
}

/* Returns the offset, in elements, of element @index in row-major order. */
static uint64_t position(const struct gmm_tensor *layout, uint64_t index)
{
	uint64_t at = 0;

	for (uint32_t i = layout->ndim; i--; index /= layout->shape[i])
		at += index % layout->shape[i] * layout->strides[i];
	return at;
}

bool layout_scatter(const struct gmm_tensor *layout, char *dst, const char *src)
{
	size_t width = gmm_dtype_bits(layout->dtype) / 8;
	uint64_t count = gmm_tensor_count(layout);

	for (uint64_t i = 0; i < count; i++)
		memcpy(dst + position(layout, i) * width, src + i * width, width);
	for (uint64_t i = 0; i < count; i++)
		if (memcmp(dst + position(layout, i) * width, src + i * width, width) != 0)
			return false;
	return true;
}
