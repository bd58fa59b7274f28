// SPDX-License-Identifier: MIT
/* Saves captured graphs, with each kernel and each image once. */
#include "graph/file/encode.h"

/* The kernels and images of the nodes, each once, in order of first use. */
struct used_code {
	VEC(const struct gmm_kernel *) kernels;
	VEC(const struct image *) images;
};

#define index_in(vec, wanted)                                          \
	({                                                             \
		size_t i_ = 0;                                         \
                                                                       \
		while (i_ < (vec)->count && (vec)->at[i_] != (wanted)) \
			i_++;                                          \
		i_;                                                    \
	})

static int collect(const struct gmm_graph *graph, struct used_code *uses)
{
	int ret = 0;

	for (size_t i = 0; i < graph->nodes.count && !ret; i++) {
		const struct gmm_kernel *kernel = graph->nodes.at[i]->kernel;

		if (!kernel || index_in(&uses->kernels, kernel) < uses->kernels.count)
			continue;
		ret = json_check_utf8("kernel", kernel->name);
		if (!ret)
			ret = vec_push(&uses->kernels, kernel);
		if (!ret && kernel->image &&
		    index_in(&uses->images, kernel->image) == uses->images.count)
			ret = vec_push(&uses->images, kernel->image);
	}
	return ret;
}

static json_t *kernel_json(const struct used_code *uses, const struct gmm_kernel *kernel)
{
	json_t *params = json_array(), *json;

	for (size_t i = 0; i < kernel->nr_params; i++) {
		const struct gmm_param *param = &kernel->params[i];

		json = json_pack("{s:i, s:b}", "offset", (int)param->offset, "write",
				 param->access == GMM_WRITE);
		if (param->dtype)
			json = with_key(json, "dtype", json_string(gmm_dtype_name(param->dtype)));
		params = with_item(params, json);
	}
	json = json_pack("{s:s, s:i, s:b}", "name", kernel->name, "args_size",
			 (int)kernel->args_size, "host_call", kernel->host_call);
	if (kernel->image)
		json = with_key(json, "image",
				json_integer(index_in(&uses->images, kernel->image)));
	return with_key(json, "params", params);
}

static json_t *node_json(const struct used_code *uses, const struct op *op,
			 struct layout_table *layouts)
{
	json_t *json = json_pack("{s:s}", "op", op_name(op->kind));
	json_t *after = json_array(), *operands = json_array();

	for (size_t i = 0; i < op->nr_after; i++)
		after = with_item(after, json_integer(op->after[i]));
	json = with_key(json, "after", after);
	if (op->kernel) {
		json = with_key(json, "kernel", json_integer(index_in(&uses->kernels, op->kernel)));
		json = with_key(json, "count", json_integer(op->count));
	}
	if (op->args_size)
		json = with_key(json, "args", encode_hex(op->args, op->args_size));
	for (size_t i = 0; i < op->nr_operands; i++) {
		const struct operand *operand = &op->operands[i];
		json_t *where =
			json_dims(2, (int64_t[]){ operand->binding, operand->tensor.offset });

		operands = with_item(operands,
				     with_item(where, encode_layout(layouts, &operand->tensor)));
	}
	return with_key(json, "operands", operands);
}

static json_t *captured_json(struct gmm_graph *graph, const struct used_code *uses)
{
	struct layout_table layouts = { json_array(), json_object() };
	json_t *bindings = encode_bindings(graph, &layouts), *nodes = json_array();

	for (size_t i = 0; i < graph->nodes.count; i++)
		nodes = with_item(nodes, node_json(uses, graph->nodes.at[i], &layouts));
	return encode_graph(graph, &layouts, bindings, nodes);
}

static int add_blobs(blob_vec *blobs, const struct gmm_graphs *graphs, const struct used_code *uses)
{
	json_t *kernels = json_array();
	int ret;

	for (size_t i = 0; i < uses->kernels.count; i++)
		kernels = with_item(kernels, kernel_json(uses, uses->kernels.at[i]));
	ret = encode_add_json(blobs, encode_manifest(graphs, kernels), MANIFEST_NAME);
	for (size_t i = 0; i < graphs->count && !ret; i++)
		ret = encode_add_json(blobs, captured_json(graphs->graphs[i], uses),
				      blob_name(GRAPH_NAME, i));
	for (size_t i = 0; i < uses->images.count && !ret; i++) {
		const struct image *image = uses->images.at[i];

		ret = encode_add_blob(blobs,
				      (struct blob){ .bytes = image->bytes, .size = image->size },
				      blob_name(IMAGE_NAME, i));
	}
	return ret;
}

int graph_save_captured(const struct gmm_graphs *graphs, const char *path, uint32_t flags)
{
	struct used_code uses = {};
	blob_vec blobs = {};
	int ret = 0;

	if (flags & GMM_GRAPH_SAVE_TEST)
		return fail(-EOPNOTSUPP, "only imported graphs are saved with a test");
	for (size_t i = 0; i < graphs->count && !ret; i++)
		ret = collect(graphs->graphs[i], &uses);
	if (!ret)
		ret = add_blobs(&blobs, graphs, &uses);
	if (!ret)
		ret = encode_write_blobs(graphs->graphs[0]->gmm, &blobs, KIND_CAPTURED, path);
	encode_release_blobs(&blobs);
	free(uses.kernels.at);
	free(uses.images.at);
	return ret;
}
