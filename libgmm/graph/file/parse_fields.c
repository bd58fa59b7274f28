// SPDX-License-Identifier: MIT
/* Parses what both kinds of graph file have: blobs, layouts, bindings, kernels' names and edges. */
#include <string.h>

#include "graph/file/parse_fields.h"

/* More than any machine has, and small enough to be counted in bits. */
#define LAYOUT_BYTES_MAX (INT64_MAX / 8)

int graph_file_find_blob(const struct graph_file *file, const char *name, const struct entry **out)
{
	*out = checkpoint_entry(file->checkpoint, name);
	if (!*out || (*out)->view || !(*out)->size)
		return fail(-EBADMSG, "its \"%s\" is missing", name);
	return 0;
}

int graph_file_read_entry(const struct entry *entry, struct blob_data *out)
{
	out->size = entry->size;
	out->bytes = malloc(out->size);
	return out->bytes ? checkpoint_read(entry, 0, out->bytes, out->size, true) : no_memory();
}

int graph_file_read_blob(const struct graph_file *file, const char *name, struct blob_data *out)
{
	const struct entry *entry;

	return graph_file_find_blob(file, name, &entry) ?: graph_file_read_entry(entry, out);
}

int graph_parse_dtype(const char *name, uint32_t *dtype)
{
	*dtype = dtype_from_name(name);
	return *dtype ? 0 : fail(-EBADMSG, "dtype \"%.40s\" is unknown", name);
}

int graph_parse_hex(const char *hex, void *bytes, size_t size, const char *what)
{
	static const char digits[] = "0123456789abcdef";
	unsigned char *each = bytes;

	if (strlen(hex) != 2 * size || strspn(hex, digits) != 2 * size)
		return fail(-EBADMSG, "its %s must be %zu bytes in hex", what, size);
	for (size_t i = 0; i < size; i++)
		each[i] = (strchr(digits, hex[2 * i]) - digits) << 4 |
			  (strchr(digits, hex[2 * i + 1]) - digits);
	return 0;
}

/* Edges that all come from earlier nodes cannot form a cycle. */
int graph_parse_edges(const json_t *after, size_t index, size_t **out, size_t *count)
{
	size_t *each = *out = new_array(json_array_size(after), sizeof(*each));

	if (!each)
		return no_memory();
	for (*count = 0; *count < json_array_size(after); ++*count) {
		const json_t *edge = json_array_get(after, *count);
		size_t from = json_integer_value(edge);

		if (!json_is_integer(edge) || (*count && from <= each[*count - 1]))
			break;
		if (from >= index)
			return fail(-EBADMSG,
				    "it waits for node %zd, which is not an earlier one: the edges "
				    "form a cycle, or the nodes are out of order",
				    from);
		each[*count] = from;
	}
	if (!json_is_array(after) || *count < json_array_size(after))
		return fail(-EBADMSG, "its edges are not a list of increasing indices");
	return 0;
}

static int parse_layout(struct graph_parser *p, json_t *json)
{
	struct gmm_tensor tensor = {};
	json_t *shape, *strides;
	const char *dtype;
	uint64_t extent;
	int ret = unpack(json, "{s:s, s:o, s:o}", "dtype", &dtype, "shape", &shape, "strides",
			 &strides);

	if (ret)
		return ret;
	if (json_array_size(shape) > GMM_MAX_DIMS)
		return fail(-EBADMSG, "it has %zu dimensions; the limit is %d",
			    json_array_size(shape), GMM_MAX_DIMS);
	tensor.ndim = json_array_size(shape);
	if (json_array_size(strides) != tensor.ndim || !json_read_dims(shape, tensor.shape) ||
	    !json_read_dims(strides, tensor.strides))
		return fail(-EBADMSG,
			    "its shape and strides are not equally long lists of integers");
	ret = graph_parse_dtype(dtype, &tensor.dtype) ?: tensor_extent(&tensor, &extent);
	if (!ret && extent > LAYOUT_BYTES_MAX)
		ret = fail(-EBADMSG, "it is too large");
	return ret ? ret : vec_push(&p->layouts, tensor);
}

static int parse_binding(struct graph_parser *p, json_t *json)
{
	const char *name, *role_text, *place_text;
	enum gmm_place place;
	json_int_t layout;
	uint32_t role;
	int ret = unpack(json, "{s:s, s:s, s:s, s:I}", "name", &name, "role", &role_text, "place",
			 &place_text, "layout", &layout);

	if (!ret)
		ret = graph_parse_index(layout, p->layouts.count, "layout");
	if (ret)
		return ret;
	for (role = GMM_ROLE_INPUT; strcmp(role_text, gmm_role_name(role)) != 0; role++)
		if (role == GMM_ROLE_SCRATCH)
			return fail(-EBADMSG, "role \"%.40s\" is unknown", role_text);
	place = strcmp(place_text, place_name(GMM_HOST)) ? GMM_DEVICE : GMM_HOST;
	if (strcmp(place_text, place_name(place)) != 0)
		return fail(-EBADMSG, "place \"%.40s\" is unknown", place_text);
	if (role == GMM_ROLE_SCRATCH && p->has_scratch[place])
		return fail(-EBADMSG, "its place has scratch already");
	p->has_scratch[place] |= role == GMM_ROLE_SCRATCH;
	return graph_add_binding(p->parsed->graph, name, &p->layouts.at[layout], role, place);
}

int graph_parse_bindings(struct graph_parser *p, json_t *json)
{
	json_int_t peak = 0;
	int ret = unpack(json, "{s?I}", "scratch_peak", &peak);

	if (!ret && peak < 0)
		ret = fail(-EBADMSG, "its \"scratch_peak\" is negative");
	if (!ret)
		ret = graph_alloc(json_array_size(json_object_get(json, "bindings")),
				  &p->parsed->graph);
	if (ret)
		return ret;
	p->parsed->graph->scratch_peak = peak;
	ret = parse_each(p, json, "layouts", "layout", parse_layout);
	if (!ret)
		ret = parse_each(p, json, "bindings", "binding", parse_binding);
	return ret ? ret : graph_sort_names(p->parsed->graph);
}

int graph_parse_new_kernel(struct graph_file *file, json_t *json, struct parsed_kernel **out)
{
	size_t nr_params = json_array_size(json_object_get(json, "params"));
	struct parsed_kernel *kernel =
		calloc(1, sizeof(*kernel) + nr_params * sizeof(struct gmm_param));
	int ret = kernel ? vec_push(&file->kernels, kernel) : no_memory();
	json_int_t image = 0;

	if (ret) {
		free(kernel);
		return ret;
	}
	*out = kernel;
	kernel->index = file->kernels.count - 1;
	kernel->nr_params = nr_params;
	ret = unpack(json, "{s:s, s?I}", "name", &kernel->name, "image", &image);
	if (ret || !json_object_get(json, "image"))
		return ret;
	return graph_file_find_blob(file, blob_name(IMAGE_NAME, (size_t)image), &kernel->image);
}
