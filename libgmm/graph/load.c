// SPDX-License-Identifier: MIT
/* Every node goes through the checks that a caller's operation does. */
#include <stdio.h>
#include <string.h>

#include "file/checkpoint.h"
#include "graph/file.h"
#include "graph/scratch.h"
#include "tensor/ops.h"
#include "tensor/tensor.h"

struct loader {
	struct gmm *gmm;
	struct gmm_checkpoint *file;
	struct gmm_graph *graph;
	VEC(struct gmm_kernel *) kernels;
};

/* A rule that a file breaks is the file's fault, not the caller's. */
static int blame_file(int err)
{
	return err == -EINVAL || err == -EEXIST ? -EBADMSG : err;
}

#define unpack(json, ...)                                       \
	({                                                      \
		json_error_t error_;                            \
                                                                \
		json_unpack_ex(json, &error_, 0, __VA_ARGS__) ? \
			fail(-EBADMSG, "%s", error_.text) :     \
			0;                                      \
	})

static int read_blob(const struct loader *l, const char *name, char **bytes, size_t *size)
{
	const struct entry *entry = checkpoint_entry(l->file, name);

	if (!entry || entry->begin == entry->end)
		return fail(-EBADMSG, "its \"%s\" is missing", name);
	*size = entry->end - entry->begin;
	*bytes = malloc(*size);
	return *bytes ? checkpoint_read(entry, 0, *bytes, *size, true) : no_memory();
}

static int read_dtype(const char *name, uint32_t *dtype)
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
	if (json_array_size(shape) > GMM_MAX_DIMS ||
	    json_array_size(strides) != json_array_size(shape) ||
	    !json_read_dims(shape, tensor->shape) || !json_read_dims(strides, tensor->strides))
		return fail(-EBADMSG, "its shape or strides are wrong");
	tensor->ndim = json_array_size(shape);
	return read_dtype(dtype, &tensor->dtype);
}

static int read_scratch(json_t *json, struct binding *binding)
{
	const char *place = NULL;
	int ret = unpack(json, "{s?s}", "scratch", &place);

	if (ret || !place)
		return ret;
	binding->scratch = true;
	binding->place = strcmp(place, "host") ? GMM_DEVICE : GMM_HOST;
	if (binding->place == GMM_DEVICE && strcmp(place, "device") != 0)
		return fail(-EBADMSG, "its scratch is in \"%.40s\", not \"host\" or \"device\"",
			    place);
	return 0;
}

static int read_bindings(struct loader *l, json_t *array)
{
	size_t count = json_array_size(array);
	struct gmm_tensor *tensors = new_array(count, sizeof(*tensors));
	const char **names = new_array(count, sizeof(*names));
	int ret = tensors && names ? 0 : no_memory();

	for (size_t i = 0; i < count && !ret; i++) {
		ret = unpack(json_array_get(array, i), "{s:s}", "name", &names[i]);
		if (!ret)
			ret = read_layout(json_array_get(array, i), &tensors[i]);
		if (ret)
			error_prefix("binding %zu", i);
	}
	if (!ret)
		ret = graph_create(l->gmm, &(struct gmm_list){ count, tensors, names }, &l->graph);
	for (size_t i = 0; i < count && !ret; i++) {
		ret = read_scratch(json_array_get(array, i), &l->graph->bindings[i]);
		if (ret)
			error_prefix("binding %zu", i);
	}
	free(tensors);
	free(names);
	return blame_file(ret);
}

static int read_param(json_t *json, struct gmm_param *param)
{
	const char *dtype = NULL;
	json_int_t offset;
	int write;
	int ret = unpack(json, "{s:I, s:b, s?s}", "offset", &offset, "write", &write, "dtype",
			 &dtype);

	if (ret)
		return ret;
	param->offset = min_u64(offset, UINT32_MAX);
	param->access = write ? GMM_WRITE : GMM_READ;
	return dtype ? read_dtype(dtype, &param->dtype) : 0;
}

static int read_kernel(struct loader *l, json_t *json)
{
	char *image = NULL, name[IMAGE_NAME_MAX];
	json_int_t args_size, image_index = -1;
	struct gmm_kernel_def def = {};
	struct gmm_kernel *kernel;
	struct gmm_param *params;
	json_t *array;
	int ret = unpack(json, "{s:s, s:I, s?I, s:o}", "name", &def.name, "args_size", &args_size,
			 "image", &image_index, "params", &array);

	if (ret)
		return fail_in(ret, "a kernel");
	def.args_size = args_size;
	def.nr_params = json_array_size(array);
	def.params = params = new_array(def.nr_params, sizeof(*params));
	if (!params)
		return no_memory();
	for (size_t i = 0; i < def.nr_params && !ret; i++)
		ret = read_param(json_array_get(array, i), &params[i]);

	if (!ret && image_index >= 0) {
		snprintf(name, sizeof(name), IMAGE_NAME, (size_t)image_index);
		ret = read_blob(l, name, &image, &def.image_size);
		def.image = image;
	}
	if (!ret)
		ret = kernel_import(l->gmm, &def, &kernel);
	if (!ret)
		ret = vec_push(&l->kernels, kernel);
	free(image);
	free(params);
	return ret;
}

static int read_kind(const struct loader *l, json_t *json, struct op_request *request)
{
	json_int_t kernel, count;
	const char *name;
	int ret = unpack(json, "{s:s}", "op", &name);

	if (ret)
		return ret;
	for (request->kind = 0; strcmp(name, op_name(request->kind)) != 0; request->kind++)
		if (request->kind == COMMAND_KERNEL)
			return fail(-EBADMSG, "operation \"%.40s\" is unknown", name);
	if (request->kind != COMMAND_KERNEL)
		return 0;

	ret = unpack(json, "{s:I, s:I}", "kernel", &kernel, "count", &count);
	if (ret)
		return ret;
	if ((uint64_t)kernel >= l->kernels.count)
		return fail(-EBADMSG, "there is no kernel %lld", (long long)kernel);
	request->kernel = l->kernels.at[kernel];
	request->count = count;
	return 0;
}

/* Until the operation is made, the binding's index rides in the tensor's id. */
static int read_operand(json_t *json, struct gmm_tensor *tensor)
{
	json_int_t binding, offset;
	int ret = unpack(json, "{s:I, s:I}", "binding", &binding, "offset", &offset);

	if (ret)
		return ret;
	tensor->id = binding;
	tensor->offset = offset;
	return read_layout(json, tensor);
}

static int read_args(const char *hex, unsigned char *args, size_t size)
{
	static const char digits[] = "0123456789abcdef";

	if (strlen(hex) != 2 * size || strspn(hex, digits) != 2 * size)
		return fail(-EBADMSG, "its args are not %zu bytes in hex", size);
	for (size_t i = 0; i < size; i++)
		args[i] = (strchr(digits, hex[2 * i]) - digits) << 4 |
			  (strchr(digits, hex[2 * i + 1]) - digits);
	return 0;
}

static int read_node(struct loader *l, json_t *json)
{
	unsigned char args[KERNEL_ARGS_MAX];
	struct op_request request = { .args = args };
	struct gmm_tensor *tensors;
	const char *hex = "";
	json_t *operands;
	struct op *op;
	int ret = read_kind(l, json, &request);

	if (!ret)
		ret = unpack(json, "{s:o, s?s}", "operands", &operands, "args", &hex);
	if (ret)
		return ret;
	request.nr_tensors = json_array_size(operands);
	request.tensors = tensors = new_array(request.nr_tensors, sizeof(*tensors));
	if (!tensors)
		return no_memory();

	for (size_t i = 0; i < request.nr_tensors && !ret; i++)
		ret = read_operand(json_array_get(operands, i), &tensors[i]);
	if (!ret)
		ret = read_args(hex, args, op_args_size(&request));
	if (!ret)
		ret = op_make(&request, &op);
	free(tensors);
	if (ret)
		return ret;

	for (size_t i = 0; i < op->nr_operands; i++) {
		op->operands[i].binding = op->operands[i].tensor.id;
		op->operands[i].tensor.id = 0;
	}
	return graph_add(l->graph, op);
}

static int read_manifest(struct loader *l, json_t *manifest)
{
	json_t *bindings = json_object_get(manifest, "bindings");
	json_t *kernels = json_object_get(manifest, "kernels");
	json_t *nodes = json_object_get(manifest, "nodes");
	int ret;

	if (!json_is_array(bindings) || !json_is_array(kernels) || !json_is_array(nodes))
		return fail(-EBADMSG, "its manifest lacks the bindings, kernels or nodes");

	ret = read_bindings(l, bindings);
	for (size_t i = 0; i < json_array_size(kernels) && !ret; i++)
		ret = read_kernel(l, json_array_get(kernels, i));
	for (size_t i = 0; i < json_array_size(nodes) && !ret; i++) {
		ret = blame_file(read_node(l, json_array_get(nodes, i)));
		if (ret)
			error_prefix("node %zu", i);
	}
	return ret ? ret : blame_file(scratch_provide(l->graph));
}

static int read_file(struct loader *l)
{
	const char *kind = checkpoint_value(l->file, KIND_KEY);
	json_t *manifest = NULL;
	char *text = NULL;
	size_t size;
	int ret;

	if (!kind || strcmp(kind, KIND_GRAPH) != 0)
		return fail(-EBADMSG, "it holds tensors, not a graph; gmm_load() reads those");
	ret = checkpoint_check_format(l->file);
	if (!ret)
		ret = read_blob(l, MANIFEST_NAME, &text, &size);
	if (!ret)
		ret = json_parse("manifest", text, size, JSON_REJECT_DUPLICATES, &manifest);
	free(text);
	if (!ret)
		ret = read_manifest(l, manifest);
	json_decref(manifest);
	return ret;
}

int gmm_graph_load(struct gmm *gmm, const char *path, struct gmm_graph **out)
{
	struct loader l = { gmm };
	int ret = path && out ? context_check(gmm) : fail_null();

	if (ret)
		return ret;
	ret = gmm_checkpoint_open(path, &l.file);
	if (ret)
		return ret;
	ret = read_file(&l);
	gmm_checkpoint_close(l.file);
	free(l.kernels.at);
	if (ret) {
		gmm_graph_destroy(l.graph);
		return fail_in(ret, "%s", path);
	}
	*out = l.graph;
	return 0;
}
