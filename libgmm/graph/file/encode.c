// SPDX-License-Identifier: MIT
#include <string.h>

#include "save/save.h"
#include "graph/file/limits.h"
#include "graph/file/encode.h"
#include "tensor/tensor.h"

json_t *with_item(json_t *array, json_t *value)
{
	if (!json_array_append_new(array, value))
		return array;
	json_decref(array);
	return NULL;
}

json_t *with_key(json_t *object, const char *key, json_t *value)
{
	if (!json_object_set_new(object, key, value))
		return object;
	json_decref(object);
	return NULL;
}

json_t *hex_json(const void *bytes, size_t size)
{
	static const char digits[] = "0123456789abcdef";
	const unsigned char *each = bytes;
	char *text = new_array(size, 2);
	json_t *json;

	for (size_t i = 0; text && i < size; i++) {
		text[2 * i] = digits[each[i] >> 4];
		text[2 * i + 1] = digits[each[i] & 15];
	}
	json = json_stringn_nocheck(text, 2 * size);
	free(text);
	return json;
}

json_t *layout_index(struct layouts *layouts, const struct gmm_tensor *tensor)
{
	char text[LAYOUT_MAX];
	json_t *index = json_object_get(layouts->indices, tensor_layout(tensor, text)), *layout;

	if (index)
		return json_incref(index);
	index = json_integer(json_array_size(layouts->array));
	layout = json_pack("{s:s}", "dtype", gmm_dtype_name(tensor->dtype));
	layout = with_key(layout, "shape", json_dims(tensor->ndim, tensor->shape));
	layout = with_key(layout, "strides", json_dims(tensor->ndim, tensor->strides));
	layouts->array = with_item(layouts->array, layout);
	layouts->indices = with_key(layouts->indices, text, json_incref(index));
	return index;
}

static json_t *binding_json(const struct gmm_graph *graph, size_t index, struct layouts *layouts)
{
	const struct binding *binding = &graph->bindings[index];
	json_t *json = json_pack("{s:s, s:s, s:s}", "name", binding->name, "role",
				 gmm_role_name(binding->role), "place", place_name(binding->place));

	return with_key(json, "layout", layout_index(layouts, &graph->tensors[index]));
}

json_t *bindings_json(struct gmm_graph *graph, struct layouts *layouts)
{
	json_t *bindings = json_array();

	pthread_mutex_lock(&graph->lock);
	for (size_t i = 0; i < graph->nr_visible; i++)
		bindings = with_item(bindings, binding_json(graph, i, layouts));
	pthread_mutex_unlock(&graph->lock);
	return bindings;
}

json_t *graph_json(const struct gmm_graph *graph, struct layouts *layouts, json_t *bindings,
		   json_t *nodes)
{
	json_t *json = with_key(layouts->indices ? json_object() : NULL, "layouts", layouts->array);

	json_decref(layouts->indices);
	json = with_key(json, "bindings", bindings);
	json = with_key(json, "scratch_peak", json_integer(graph->scratch_peak));
	return with_key(json, "nodes", nodes);
}

json_t *manifest_json(const struct gmm_graphs *graphs, json_t *kernels)
{
	const struct device *device = graphs->graphs[0]->gmm->device;
	json_t *json =
		json_pack("{s:{s:s, s:s}}", "device", "arch", device->arch, "model", device->model);
	json_t *names = json_array();

	for (size_t i = 0; i < graphs->count; i++)
		names = with_item(names, json_string(graphs->names[i]));
	return with_key(with_key(json, "kernels", kernels), "graphs", names);
}

int blobs_add(blob_vec *blobs, struct blob blob, const char *name)
{
	int ret;

	snprintf(blob.name, sizeof(blob.name), "%s", name);
	ret = vec_push(blobs, blob);
	if (ret)
		free(blob.text);
	return ret;
}

int blobs_add_json(blob_vec *blobs, json_t *json, const char *name)
{
	int ret = check_json_counts(name, json, -EINVAL);
	char *text = ret ? NULL : json_to_text(json);

	json_decref(json);
	if (!ret)
		ret = text ? check_json_size(name, strlen(text), -EINVAL) : no_memory();
	if (ret) {
		free(text);
		return ret;
	}
	return blobs_add(blobs, (struct blob){ .bytes = text, .text = text, .size = strlen(text) },
			 name);
}

static int plan_blob(struct save *save, const struct blob *blob, struct save_entry *item)
{
	const struct gmm_tensor tensor = bytes_at(blob->id, blob->offset, blob->size);

	*item = (struct save_entry){ { blob->name, GMM_U8, 1, &blob->size },
				     { blob->bytes, blob->size } };
	if (!blob->id)
		return 0;
	return gather_hold(save->job, &tensor, &item->input, &item->bytes) ?:
		       gather_check_streams(save->job);
}

int blobs_write(struct gmm *gmm, const blob_vec *blobs, const char *kind, const char *path)
{
	struct save save = { gmm };
	int ret = plan_init(&save.plan, blobs->count) ?: job_create(gmm, NULL, &save.job);

	for (size_t i = 0; i < blobs->count && !ret; i++)
		ret = plan_blob(&save, &blobs->at[i], &save.plan.entries[i]);
	if (!ret)
		ret = plan_make(&save.plan, &save.opts);
	if (!ret)
		ret = plan_set_metadata(&save.plan, KIND_KEY, kind);
	if (!ret)
		ret = save_write(&save, path, SAVE_TO_FILE);
	save_release(&save);
	return ret;
}

void blobs_release(blob_vec *blobs)
{
	for (size_t i = 0; i < blobs->count; i++)
		free(blobs->at[i].text);
	free(blobs->at);
}
