// SPDX-License-Identifier: MIT
#include <stdio.h>
#include <string.h>

#include "file/save.h"
#include "graph/file.h"
#include "graph/graph.h"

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
	struct op *op;
	int ret = 0;

	for (size_t i = 0; i < graph->count && !ret; i++)
		ret = check_utf8("binding", graph->bindings[i].name);

	list_for_each_entry(op, &graph->ops, link) {
		const struct gmm_kernel *kernel = op->kernel;

		if (ret || !kernel || index_in(&uses->kernels, kernel) < uses->kernels.count)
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

static json_t *with_layout(json_t *object, const struct gmm_tensor *tensor)
{
	object = set(object, "dtype", json_string(gmm_dtype_name(tensor->dtype)));
	object = set(object, "shape", json_dims(tensor->ndim, tensor->shape));
	return set(object, "strides", json_dims(tensor->ndim, tensor->strides));
}

static json_t *binding_json(const struct gmm_graph *graph, size_t index)
{
	const struct binding *binding = &graph->bindings[index];
	json_t *json =
		with_layout(json_pack("{s:s}", "name", binding->name), &graph->tensors[index]);

	if (!binding->scratch)
		return json;
	return set(json, "scratch", json_string(binding->place == GMM_HOST ? "host" : "device"));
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
	json = json_pack("{s:s, s:i}", "name", kernel->name, "args_size", (int)kernel->args_size);
	if (kernel->image)
		json = set(json, "image", json_integer(index_in(&uses->images, kernel->image)));
	return set(json, "params", params);
}

static json_t *hex_json(const unsigned char *bytes, size_t size)
{
	char text[2 * KERNEL_ARGS_MAX + 1] = "";

	for (size_t i = 0; i < size; i++)
		sprintf(text + 2 * i, "%02x", bytes[i]);
	return json_string(text);
}

static json_t *node_json(const struct uses *uses, const struct op *op)
{
	json_t *json = json_pack("{s:s}", "op", op_name(op->kind)), *operands = json_array();

	if (op->kernel) {
		json = set(json, "kernel", json_integer(index_in(&uses->kernels, op->kernel)));
		json = set(json, "count", json_integer(op->count));
	}
	if (op->args_size)
		json = set(json, "args", hex_json(op->args, op->args_size));
	for (size_t i = 0; i < op->nr_operands; i++) {
		const struct operand *operand = &op->operands[i];
		json_t *where = json_pack("{s:I, s:I}", "binding", (json_int_t)operand->binding,
					  "offset", (json_int_t)operand->tensor.offset);

		operands = append(operands, with_layout(where, &operand->tensor));
	}
	return set(json, "operands", operands);
}

static char *manifest_text(struct gmm_graph *graph, const struct uses *uses)
{
	json_t *bindings = json_array(), *kernels = json_array(), *nodes = json_array(), *manifest;
	struct op *op;
	char *text;

	pthread_mutex_lock(&graph->lock);
	for (size_t i = 0; i < graph->count; i++)
		bindings = append(bindings, binding_json(graph, i));
	pthread_mutex_unlock(&graph->lock);
	for (size_t i = 0; i < uses->kernels.count; i++)
		kernels = append(kernels, kernel_json(uses, uses->kernels.at[i]));
	list_for_each_entry(op, &graph->ops, link)
		nodes = append(nodes, node_json(uses, op));

	manifest = set(set(set(json_object(), "bindings", bindings), "kernels", kernels), "nodes",
		       nodes);
	text = json_dumps(manifest, JSON_COMPACT);
	json_decref(manifest);
	return text;
}

struct blob {
	char name[IMAGE_NAME_MAX];
	int64_t size;
};

static struct item blob_item(struct blob *blob, const char *bytes, size_t size)
{
	blob->size = size;
	return (struct item){ { blob->name, GMM_U8, 1, &blob->size }, { bytes, size } };
}

static int write_file(struct gmm *gmm, const char *path, const char *manifest,
		      const struct uses *uses)
{
	size_t count = uses->images.count;
	struct blob *blobs = new_array(count + 1, sizeof(*blobs));
	struct save save = { gmm, { .flags = GMM_SAVE_NO_CHECKSUMS } };
	int ret = blobs ? plan_init(&save.plan, count + 1) : no_memory();

	if (!ret) {
		for (size_t i = 0; i < count; i++) {
			snprintf(blobs[i].name, IMAGE_NAME_MAX, IMAGE_NAME, i);
			save.plan.items[i] = blob_item(&blobs[i], uses->images.at[i]->bytes,
						       uses->images.at[i]->size);
		}
		snprintf(blobs[count].name, IMAGE_NAME_MAX, MANIFEST_NAME);
		save.plan.items[count] = blob_item(&blobs[count], manifest, strlen(manifest));
		ret = plan_make(&save.plan, &save.opts);
	}
	if (!ret)
		ret = plan_set_metadata(&save.plan, KIND_KEY, KIND_GRAPH);
	if (!ret)
		ret = save_write(&save, path, TARGET_FILE);
	save_release(&save);
	free(blobs);
	return ret;
}

int gmm_graph_save(struct gmm_graph *graph, const char *path)
{
	int ret = path ? graph_check(graph) : fail_null();
	struct uses uses = {};
	char *manifest;

	if (ret)
		return ret;
	ret = collect(graph, &uses);
	if (!ret) {
		manifest = manifest_text(graph, &uses);
		ret = manifest ? write_file(graph->gmm, path, manifest, &uses) : no_memory();
		free(manifest);
	}
	free(uses.kernels.at);
	free(uses.images.at);
	return ret ? fail_in(ret, "cannot save %s", path) : 0;
}
