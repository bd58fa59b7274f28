// SPDX-License-Identifier: MIT
#include <string.h>

#include "graph/file/encode.h"
#include "save/save.h"

json_t *encode_hex(const void *bytes, size_t size)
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

json_t *encode_layout_keys(json_t *json, const struct gmm_tensor *tensor)
{
	json = with_key(json, "dtype", json_string(gmm_dtype_name(tensor->dtype)));
	json = with_key(json, "shape", json_dims(tensor->ndim, tensor->shape));
	return with_key(json, "strides", json_dims(tensor->ndim, tensor->strides));
}

json_t *encode_launch_keys(json_t *json, const struct foreign_node *node)
{
	const uint32_t *grid = node->grid, *block = node->block;

	json = with_key(json, "grid", json_dims(3, (int64_t[]){ grid[0], grid[1], grid[2] }));
	return with_key(json, "block", json_dims(3, (int64_t[]){ block[0], block[1], block[2] }));
}

json_t *encode_layout(struct layout_table *layouts, const struct gmm_tensor *tensor)
{
	char text[LAYOUT_MAX];
	json_t *index = json_object_get(layouts->indices, tensor_layout(tensor, text));

	if (index)
		return json_incref(index);
	index = json_integer(json_array_size(layouts->array));
	layouts->array = with_item(layouts->array, encode_layout_keys(json_object(), tensor));
	layouts->indices = with_key(layouts->indices, text, json_incref(index));
	return index;
}

json_t *encode_binding(const struct binding *binding)
{
	return json_pack("{s:s, s:s, s:s}", "name", binding->name, "role",
			 gmm_role_name(binding->role), "place", place_name(binding->place));
}

json_t *encode_bindings(struct gmm_graph *graph, struct layout_table *layouts)
{
	json_t *bindings = json_array();

	pthread_mutex_lock(&graph->lock);
	for (size_t i = 0; i < graph->nr_named; i++)
		bindings =
			with_item(bindings, with_key(encode_binding(&graph->bindings[i]), "layout",
						     encode_layout(layouts, &graph->tensors[i])));
	pthread_mutex_unlock(&graph->lock);
	return bindings;
}

json_t *encode_graph(const struct gmm_graph *graph, struct layout_table *layouts, json_t *bindings,
		     json_t *nodes)
{
	json_t *json = with_key(layouts->indices ? json_object() : NULL, "layouts", layouts->array);

	json_decref(layouts->indices);
	json = with_key(json, "bindings", bindings);
	json = with_key(json, "scratch_peak", json_integer(graph->scratch_peak));
	return with_key(json, "nodes", nodes);
}

json_t *encode_manifest(const struct gmm_graphs *graphs, json_t *kernels)
{
	const struct device *device = graphs->graphs[0]->gmm->device;
	json_t *json =
		json_pack("{s:{s:s, s:s}}", "device", "arch", device->arch, "model", device->model);
	json_t *names = json_array();

	for (size_t i = 0; i < graphs->count; i++)
		names = with_item(names, json_string(graphs->names[i]));
	return with_key(with_key(json, "kernels", kernels), "graphs", names);
}

int encode_add_blob(blob_vec *blobs, struct blob blob, const char *name)
{
	int ret;

	snprintf(blob.name, sizeof(blob.name), "%s", name);
	ret = vec_push(blobs, blob);
	if (ret)
		free(blob.text);
	return ret;
}

int encode_add_json(blob_vec *blobs, json_t *json, const char *name)
{
	int ret = graph_file_check_counts(name, json, -EINVAL);
	char *text = ret ? NULL : json_to_text(json);

	json_decref(json);
	if (!ret)
		ret = text ? graph_file_check_size(name, strlen(text), -EINVAL) : no_memory();
	if (ret) {
		free(text);
		return ret;
	}
	return encode_add_blob(
		blobs, (struct blob){ .bytes = text, .text = text, .size = strlen(text) }, name);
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

int encode_write_blobs(struct gmm *gmm, const blob_vec *blobs, const char *kind, const char *path)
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

void encode_release_blobs(blob_vec *blobs)
{
	for (size_t i = 0; i < blobs->count; i++)
		free(blobs->at[i].text);
	free(blobs->at);
}
