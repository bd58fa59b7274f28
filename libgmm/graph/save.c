// SPDX-License-Identifier: MIT
#include <stdio.h>
#include <string.h>

#include "file/save.h"
#include "graph/file.h"
#include "tensor/tensor.h"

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

	for (size_t i = 0; i < graph->count && !ret; i++)
		ret = check_utf8("binding", graph->bindings[i].name);

	for (size_t i = 0; i < graph->ops.count && !ret; i++) {
		const struct gmm_kernel *kernel = graph->ops.at[i]->kernel;

		if (!kernel || index_in(&uses->kernels, kernel) < uses->kernels.count)
			continue;
		ret = check_utf8("kernel", kernel->name);
		if (!ret)
			ret = vec_push(&uses->kernels, kernel);
		if (!ret && kernel->image &&
		    index_in(&uses->images, kernel->image) == uses->images.count)
			ret = vec_push(&uses->images, kernel->image);
	}
	return ret;
}

/* These builders give NULL once memory has run out, and pass a NULL on. */
static json_t *append(json_t *array, json_t *value)
{
	if (!json_array_append_new(array, value))
		return array;
	json_decref(array);
	return NULL;
}

static json_t *set(json_t *object, const char *key, json_t *value)
{
	if (!json_object_set_new(object, key, value))
		return object;
	json_decref(object);
	return NULL;
}

static char *dump(json_t *json)
{
	char *text = json_dumps(json, JSON_COMPACT);

	json_decref(json);
	return text;
}

/* A graph's distinct layouts, and their indices by their text. */
struct layouts {
	json_t *array, *indices;
};

static json_t *layout_index(struct layouts *layouts, const struct gmm_tensor *tensor)
{
	char text[LAYOUT_MAX];
	json_t *index = json_object_get(layouts->indices, tensor_layout(tensor, text)), *layout;

	if (index)
		return json_incref(index);
	index = json_integer(json_array_size(layouts->array));
	layout = json_pack("{s:s}", "dtype", gmm_dtype_name(tensor->dtype));
	layout = set(layout, "shape", json_dims(tensor->ndim, tensor->shape));
	layout = set(layout, "strides", json_dims(tensor->ndim, tensor->strides));
	layouts->array = append(layouts->array, layout);
	layouts->indices = set(layouts->indices, text, json_incref(index));
	return index;
}

static json_t *binding_json(const struct gmm_graph *graph, size_t index, struct layouts *layouts)
{
	const struct binding *binding = &graph->bindings[index];
	json_t *json = json_pack("{s:s, s:s, s:s}", "name", binding->name, "role",
				 gmm_role_name(binding->role), "place", place_name(binding->place));

	return set(json, "layout", layout_index(layouts, &graph->tensors[index]));
}

static json_t *kernel_json(const struct uses *uses, const struct gmm_kernel *kernel)
{
	json_t *params = json_array(), *json;

	for (size_t i = 0; i < kernel->nr_params; i++) {
		const struct gmm_param *param = &kernel->params[i];

		json = json_pack("{s:i, s:b}", "offset", (int)param->offset, "write",
				 param->access == GMM_WRITE);
		if (param->dtype)
			json = set(json, "dtype", json_string(gmm_dtype_name(param->dtype)));
		params = append(params, json);
	}
	json = json_pack("{s:s, s:i, s:b}", "name", kernel->name, "args_size",
			 (int)kernel->args_size, "host_call", kernel->host_call);
	if (kernel->image)
		json = set(json, "image", json_integer(index_in(&uses->images, kernel->image)));
	return set(json, "params", params);
}

static json_t *hex_json(const unsigned char *bytes, size_t size)
{
	static const char digits[] = "0123456789abcdef";
	char text[2 * ARGS_MAX];

	for (size_t i = 0; i < size; i++) {
		text[2 * i] = digits[bytes[i] >> 4];
		text[2 * i + 1] = digits[bytes[i] & 15];
	}
	return json_stringn_nocheck(text, 2 * size);
}

static json_t *node_json(const struct uses *uses, const struct op *op, struct layouts *layouts)
{
	json_t *json = json_pack("{s:s}", "op", op_name(op->kind));
	json_t *after = json_array(), *operands = json_array();

	for (size_t i = 0; i < op->nr_after; i++)
		after = append(after, json_integer(op->after[i]));
	json = set(json, "after", after);
	if (op->kernel) {
		json = set(json, "kernel", json_integer(index_in(&uses->kernels, op->kernel)));
		json = set(json, "count", json_integer(op->count));
	}
	if (op->args_size)
		json = set(json, "args", hex_json(op->args, op->args_size));
	for (size_t i = 0; i < op->nr_operands; i++) {
		const struct operand *operand = &op->operands[i];
		json_t *where =
			json_dims(2, (int64_t[]){ operand->binding, operand->tensor.offset });

		operands = append(operands, append(where, layout_index(layouts, &operand->tensor)));
	}
	return set(json, "operands", operands);
}

static char *graph_text(struct gmm_graph *graph, const struct uses *uses)
{
	json_t *bindings = json_array(), *nodes = json_array(), *json;
	struct layouts layouts = { json_array(), json_object() };

	pthread_mutex_lock(&graph->lock);
	for (size_t i = 0; i < graph->count; i++)
		bindings = append(bindings, binding_json(graph, i, &layouts));
	pthread_mutex_unlock(&graph->lock);
	for (size_t i = 0; i < graph->ops.count; i++)
		nodes = append(nodes, node_json(uses, graph->ops.at[i], &layouts));
	json_decref(layouts.indices);

	json = set(set(json_object(), "layouts", layouts.array), "bindings", bindings);
	json = set(json, "scratch_peak", json_integer(graph->scratch_peak));
	return dump(set(json, "nodes", nodes));
}

static char *manifest_text(const struct gmm_graphs *graphs, const struct uses *uses)
{
	const struct device *device = graphs->graphs[0]->gmm->device;
	json_t *kernels = json_array(), *names = json_array();
	json_t *json =
		json_pack("{s:{s:s, s:s}}", "device", "arch", device->arch, "model", device->model);

	for (size_t i = 0; i < uses->kernels.count; i++)
		kernels = append(kernels, kernel_json(uses, uses->kernels.at[i]));
	for (size_t i = 0; i < graphs->count; i++)
		names = append(names, json_string(graphs->names[i]));
	return dump(set(set(json, "kernels", kernels), "graphs", names));
}

struct blob {
	char name[BLOB_NAME_MAX];
	const char *bytes;
	int64_t size;
	char *text; /* @bytes, if they are to be freed */
};

static int set_text(struct blob *blob, char *text)
{
	if (!text)
		return no_memory();
	blob->bytes = blob->text = text;
	blob->size = strlen(text);
	return 0;
}

static int fill_blobs(struct blob *blob, const struct gmm_graphs *graphs, const struct uses *uses)
{
	int ret = set_text(blob, manifest_text(graphs, uses));

	snprintf(blob++->name, BLOB_NAME_MAX, MANIFEST_NAME);
	for (size_t i = 0; i < graphs->count && !ret; i++, blob++) {
		snprintf(blob->name, BLOB_NAME_MAX, GRAPH_NAME, i);
		ret = set_text(blob, graph_text(graphs->graphs[i], uses));
	}
	for (size_t i = 0; i < uses->images.count && !ret; i++, blob++) {
		snprintf(blob->name, BLOB_NAME_MAX, IMAGE_NAME, i);
		blob->bytes = uses->images.at[i]->bytes;
		blob->size = uses->images.at[i]->size;
	}
	return ret;
}

static int write_blobs(struct gmm *gmm, const char *path, const struct blob *blobs, size_t count)
{
	struct save save = { gmm };
	int ret = plan_init(&save.plan, count);

	for (size_t i = 0; i < count && !ret; i++)
		save.plan.items[i] = (struct item){ { blobs[i].name, GMM_U8, 1, &blobs[i].size },
						    { blobs[i].bytes, blobs[i].size } };
	if (!ret)
		ret = plan_make(&save.plan, &save.opts);
	if (!ret)
		ret = plan_set_metadata(&save.plan, KIND_KEY, KIND_GRAPH);
	if (!ret)
		ret = save_write(&save, path, TARGET_FILE);
	save_release(&save);
	return ret;
}

static int write_file(const struct gmm_graphs *graphs, const char *path, const struct uses *uses)
{
	size_t count = 1 + graphs->count + uses->images.count;
	struct blob *blobs = new_array(count, sizeof(*blobs));
	int ret;

	if (!blobs)
		return no_memory();
	ret = fill_blobs(blobs, graphs, uses);
	if (!ret)
		ret = write_blobs(graphs->graphs[0]->gmm, path, blobs, count);
	for (size_t i = 0; i < count; i++)
		free(blobs[i].text);
	free(blobs);
	return ret;
}

static int check_member(const struct gmm_graphs *graphs, size_t index)
{
	const char *name = graphs->names[index];
	int ret = graph_check(graphs->graphs[index]);

	if (!ret)
		ret = name ? check_utf8("graph", name) :
			     fail(-EINVAL, "graph %zu has no name", index);
	if (ret)
		return ret;
	if (graphs->graphs[index]->gmm != graphs->graphs[0]->gmm)
		return fail(-EINVAL, "graph \"%s\" belongs to another context than the first",
			    name);
	for (size_t i = 0; i < index; i++)
		if (!strcmp(graphs->names[i], name))
			return fail(-EEXIST, "two graphs are named \"%s\"", name);
	return 0;
}

int gmm_graphs_save(const struct gmm_graphs *graphs, const char *path)
{
	struct uses uses = {};
	int ret = 0;

	if (!graphs || !graphs->graphs || !graphs->names || !path)
		return fail_null();
	if (!graphs->count)
		ret = fail(-EINVAL, "there is no graph");
	for (size_t i = 0; i < graphs->count && !ret; i++)
		ret = check_member(graphs, i) ?: collect(graphs->graphs[i], &uses);
	if (!ret)
		ret = write_file(graphs, path, &uses);
	free(uses.kernels.at);
	free(uses.images.at);
	return ret ? fail_in(ret, "cannot save %s", path) : 0;
}

int gmm_graph_save(struct gmm_graph *graph, const char *path)
{
	return gmm_graphs_save(&(struct gmm_graphs){ 1, &graph, (const char *[]){ "main" } }, path);
}
