// SPDX-License-Identifier: MIT
#include <inttypes.h>
#include <string.h>

#include "graph/file/decode.h"
#include "tensor/ops.h"
#include "tensor/tensor.h"

struct decoder {
	find_kernel_fn find_kernel;
	void *arg;
	struct gmm_graph *graph;
	layout_vec layouts, operands;
	bool has_scratch[2];
};

int decode_dtype(const char *name, uint32_t *dtype)
{
	*dtype = dtype_from_name(name);
	return *dtype ? 0 : fail(-EBADMSG, "dtype \"%.40s\" is unknown", name);
}

static int read_layout(json_t *json, struct gmm_tensor *tensor)
{
	json_t *shape, *strides;
	const char *dtype;
	int ret = unpack(json, "{s:s, s:o, s:o}", "dtype", &dtype, "shape", &shape, "strides",
			 &strides);

	if (ret)
		return ret;
	if (json_array_size(shape) > GMM_MAX_DIMS)
		return fail(-EBADMSG, "it has %zu dimensions; the limit is %d",
			    json_array_size(shape), GMM_MAX_DIMS);
	if (json_array_size(strides) != json_array_size(shape) ||
	    !json_read_dims(shape, tensor->shape) || !json_read_dims(strides, tensor->strides))
		return fail(-EBADMSG, "its shape or strides are wrong");
	tensor->ndim = json_array_size(shape);
	return decode_dtype(dtype, &tensor->dtype);
}

int decode_layouts(json_t *graph, layout_vec *layouts)
{
	const json_t *array = json_object_get(graph, "layouts");

	if (!json_is_array(array) || !json_is_array(json_object_get(graph, "bindings")) ||
	    !json_is_array(json_object_get(graph, "nodes")))
		return fail(-EBADMSG, "it lacks the layouts, bindings or nodes");
	for (size_t i = 0; i < json_array_size(array); i++) {
		struct gmm_tensor tensor = {};
		int ret =
			read_layout(json_array_get(array, i), &tensor) ?: vec_push(layouts, tensor);

		if (ret)
			return fail_in(ret, "layout %zu", i);
	}
	return 0;
}

static int find_layout(const layout_vec *layouts, int64_t index, struct gmm_tensor *tensor)
{
	if ((uint64_t)index >= layouts->count)
		return fail(-EBADMSG, "there is no layout %" PRId64, index);
	*tensor = layouts->at[index];
	return 0;
}

int decode_binding(json_t *json, const layout_vec *layouts, struct declared *b)
{
	const char *role, *place;
	json_int_t layout;
	int ret = unpack(json, "{s:s, s:s, s:s, s:I}", "name", &b->name, "role", &role, "place",
			 &place, "layout", &layout);

	if (!ret)
		ret = find_layout(layouts, layout, &b->tensor);
	if (ret)
		return ret;
	for (b->role = GMM_ROLE_INPUT; strcmp(role, gmm_role_name(b->role)) != 0; b->role++)
		if (b->role == GMM_ROLE_SCRATCH)
			return fail(-EBADMSG, "role \"%.40s\" is unknown", role);
	b->place = strcmp(place, place_name(GMM_HOST)) ? GMM_DEVICE : GMM_HOST;
	if (strcmp(place, place_name(b->place)) != 0)
		return fail(-EBADMSG, "place \"%.40s\" is unknown", place);
	return 0;
}

static int add_binding(struct decoder *d, json_t *json)
{
	struct declared b;
	int ret = decode_binding(json, &d->layouts, &b);

	if (ret)
		return ret;
	if (b.role == GMM_ROLE_SCRATCH && d->has_scratch[b.place])
		return fail(-EBADMSG, "its place has scratch already");
	d->has_scratch[b.place] |= b.role == GMM_ROLE_SCRATCH;
	return graph_add_binding(d->graph, b.name, &b.tensor, b.role, b.place);
}

static int read_kind(const struct decoder *d, json_t *json, struct op_request *request)
{
	json_int_t kernel, count;
	const char *name;
	int ret = unpack(json, "{s:s}", "op", &name);

	if (ret)
		return ret;
	for (request->kind = 0; strcmp(name, op_name(request->kind)) != 0; request->kind++)
		if (request->kind == OP_KERNEL)
			return fail(-EBADMSG, "operation \"%.40s\" is unknown", name);
	if (request->kind != OP_KERNEL)
		return 0;

	ret = unpack(json, "{s:I, s:I}", "kernel", &kernel, "count", &count);
	if (ret)
		return ret;
	request->count = count;
	return d->find_kernel(d->arg, kernel, &request->kernel);
}

/* Until the operation is made, the binding's index rides in the tensor's id. */
static int add_operand(struct decoder *d, const json_t *json)
{
	struct gmm_tensor tensor;
	int64_t fields[3];
	int ret;

	if (json_array_size(json) != ARRAY_SIZE(fields) || !json_read_dims(json, fields))
		return fail(-EBADMSG, "an operand is not a binding, an offset and a layout");
	ret = find_layout(&d->layouts, fields[2], &tensor);
	if (ret)
		return ret;
	tensor.id = fields[0];
	tensor.offset = fields[1];
	return vec_push(&d->operands, tensor);
}

int decode_hex(const char *hex, void *bytes, size_t size)
{
	static const char digits[] = "0123456789abcdef";
	unsigned char *each = bytes;

	if (strlen(hex) != 2 * size || strspn(hex, digits) != 2 * size)
		return fail(-EBADMSG, "its args are not %zu bytes in hex", size);
	for (size_t i = 0; i < size; i++)
		each[i] = (strchr(digits, hex[2 * i]) - digits) << 4 |
			  (strchr(digits, hex[2 * i + 1]) - digits);
	return 0;
}

/* Edges that all lead back cannot make a cycle. */
int decode_edges(const json_t *after, size_t index, size_t **out, size_t *count)
{
	size_t *each = *out = new_array(json_array_size(after), sizeof(*each));

	if (!each)
		return no_memory();
	for (*count = 0; *count < json_array_size(after); ++*count) {
		const json_t *edge = json_array_get(after, *count);
		json_int_t from = json_is_integer(edge) ? json_integer_value(edge) : -1;

		if (from < 0 || (*count && (size_t)from <= each[*count - 1]))
			break;
		if ((size_t)from >= index)
			return fail(
				-EBADMSG,
				"it waits for node %zu, which does not come before it: the edges "
				"make a cycle, or the nodes are out of order",
				(size_t)from);
		each[*count] = from;
	}
	if (!json_is_array(after) || *count < json_array_size(after))
		return fail(-EBADMSG, "its edges are not a list of rising indices");
	return 0;
}

static int add_node(struct decoder *d, json_t *json)
{
	unsigned char args[ARGS_MAX];
	struct op_request request = { .args = args };
	json_t *operands, *after;
	const char *hex = "";
	struct op *op;
	int ret = read_kind(d, json, &request);

	if (!ret)
		ret = unpack(json, "{s:o, s:o, s?s}", "after", &after, "operands", &operands,
			     "args", &hex);
	d->operands.count = 0;
	for (size_t i = 0; !ret && i < json_array_size(operands); i++)
		ret = add_operand(d, json_array_get(operands, i));
	request.tensors = d->operands.at;
	request.nr_tensors = d->operands.count;
	if (!ret)
		ret = decode_hex(hex, args, op_args_size(&request));
	if (!ret)
		ret = op_make(&request, &op);
	if (ret)
		return ret;

	for (size_t i = 0; i < op->nr_operands; i++) {
		op->operands[i].binding = op->operands[i].tensor.id;
		op->operands[i].tensor.id = 0;
	}
	return graph_add(d->graph, op) ?:
		       decode_edges(after, d->graph->ops.count - 1, &op->after, &op->nr_after);
}

int decode_graph(struct gmm *gmm, json_t *json, find_kernel_fn find_kernel, void *arg,
		 struct gmm_graph **out)
{
	json_t *nodes = json_object_get(json, "nodes");
	json_t *bindings = json_object_get(json, "bindings");
	struct decoder d = { find_kernel, arg };
	int ret;

	ret = graph_create(gmm, json_array_size(bindings), out);
	if (ret)
		return ret;
	d.graph = *out;
	d.graph->scratch_peak = json_integer_value(json_object_get(json, "scratch_peak"));

	ret = decode_layouts(json, &d.layouts);
	if (!ret)
		ret = decode_each(&d, bindings, "binding", add_binding);
	if (!ret)
		ret = graph_index(d.graph);
	if (!ret)
		ret = decode_each(&d, nodes, "node", add_node);
	free(d.layouts.at);
	free(d.operands.at);
	/* A rule that a file breaks is the file's fault, not the caller's. */
	return ret == -EINVAL || ret == -EEXIST ? -EBADMSG : ret;
}
