// SPDX-License-Identifier: MIT
#include <string.h>

#include "core/opts.h"
#include "graph/file/import_format.h"

/* What the nodes refer to, each once, in order of first use. */
struct uses {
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

static int collect(const struct gmm_graph *graph, struct uses *uses)
{
	int ret = 0;

	for (size_t i = 0; i < graph->ops.count && !ret; i++) {
		const struct gmm_kernel *kernel = graph->ops.at[i]->kernel;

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

static json_t *kernel_json(const struct uses *uses, const struct gmm_kernel *kernel)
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

static json_t *node_json(const struct uses *uses, const struct op *op, struct layouts *layouts)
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
		json = with_key(json, "args", hex_json(op->args, op->args_size));
	for (size_t i = 0; i < op->nr_operands; i++) {
		const struct operand *operand = &op->operands[i];
		json_t *where =
			json_dims(2, (int64_t[]){ operand->binding, operand->tensor.offset });

		operands = with_item(operands,
				     with_item(where, layout_index(layouts, &operand->tensor)));
	}
	return with_key(json, "operands", operands);
}

static json_t *captured_json(struct gmm_graph *graph, const struct uses *uses)
{
	struct layouts layouts = { json_array(), json_object() };
	json_t *bindings = bindings_json(graph, &layouts), *nodes = json_array();

	for (size_t i = 0; i < graph->ops.count; i++)
		nodes = with_item(nodes, node_json(uses, graph->ops.at[i], &layouts));
	return graph_json(graph, &layouts, bindings, nodes);
}

static int add_blobs(blob_vec *blobs, const struct gmm_graphs *graphs, const struct uses *uses)
{
	json_t *kernels = json_array();
	int ret;

	for (size_t i = 0; i < uses->kernels.count; i++)
		kernels = with_item(kernels, kernel_json(uses, uses->kernels.at[i]));
	ret = blobs_add_json(blobs, manifest_json(graphs, kernels), MANIFEST_NAME);
	for (size_t i = 0; i < graphs->count && !ret; i++)
		ret = blobs_add_json(blobs, captured_json(graphs->graphs[i], uses),
				     blob_name(GRAPH_NAME, i));
	for (size_t i = 0; i < uses->images.count && !ret; i++) {
		const struct image *image = uses->images.at[i];

		ret = blobs_add(blobs, (struct blob){ .bytes = image->bytes, .size = image->size },
				blob_name(IMAGE_NAME, i));
	}
	return ret;
}

static int save_captured(const struct gmm_graphs *graphs, const char *path, uint32_t flags)
{
	struct uses uses = {};
	blob_vec blobs = {};
	int ret = 0;

	if (flags & GMM_GRAPH_SAVE_TEST)
		return fail(-EOPNOTSUPP, "only imported graphs are saved with a test");
	for (size_t i = 0; i < graphs->count && !ret; i++)
		ret = collect(graphs->graphs[i], &uses);
	if (!ret)
		ret = add_blobs(&blobs, graphs, &uses);
	if (!ret)
		ret = blobs_write(graphs->graphs[0]->gmm, &blobs, KIND_GRAPH, path);
	blobs_release(&blobs);
	free(uses.kernels.at);
	free(uses.images.at);
	return ret;
}

static int check_member(const struct gmm_graphs *graphs, size_t index)
{
	const char *name = graphs->names[index];
	int ret = graph_check(graphs->graphs[index]);

	if (!ret)
		ret = name ? json_check_utf8("graph", name) :
			     fail(-EINVAL, "graph %zu has no name", index);
	if (ret)
		return ret;
	if (graphs->graphs[index]->gmm != graphs->graphs[0]->gmm)
		return fail(-EINVAL, "graph \"%s\" belongs to another context than the first",
			    name);
	if (!graphs->graphs[index]->import != !graphs->graphs[0]->import)
		return fail(-EINVAL, "imported graphs and gmm's own need separate files");
	for (size_t i = 0; i < index; i++)
		if (!strcmp(graphs->names[i], name))
			return fail(-EEXIST, "two graphs are named \"%s\"", name);
	for (size_t i = 0; i < graphs->graphs[index]->nr_visible && !ret; i++)
		ret = json_check_utf8("binding", graphs->graphs[index]->bindings[i].name);
	return ret;
}

int gmm_graphs_save(const struct gmm_graphs *graphs, const char *path,
		    const struct gmm_graph_save_opts *theirs)
{
	struct gmm_graph_save_opts opts = {};
	uint32_t caveats = 0;
	int ret;

	if (!graphs || !graphs->graphs || !graphs->names || !path)
		return fail_null();
	ret = opts_read(&opts, theirs);
	if (!ret)
		ret = check_flags(opts.flags, GMM_GRAPH_SAVE_TEST) ?: check_flags(opts.reserved, 0);
	if (!ret && !graphs->count)
		ret = fail(-EINVAL, "there is no graph");
	for (size_t i = 0; i < graphs->count && !ret; i++)
		ret = check_member(graphs, i);
	if (!ret && graphs->graphs[0]->import)
		ret = save_imported(graphs, path, opts.flags, &caveats);
	else if (!ret)
		ret = save_captured(graphs, path, opts.flags);
	if (!ret && opts.caveats)
		*opts.caveats = caveats;
	return ret ? fail_in(ret, "cannot save %s", path) : 0;
}

int gmm_graph_save(struct gmm_graph *graph, const char *path,
		   const struct gmm_graph_save_opts *opts)
{
	return gmm_graphs_save(&(struct gmm_graphs){ 1, &graph, (const char *[]){ "main" } }, path,
			       opts);
}
