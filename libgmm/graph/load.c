// SPDX-License-Identifier: MIT
/* Opens a graph file, and loads the kernels that the chosen graphs use. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "core/opts.h"
#include "file/checkpoint.h"
#include "graph/decode.h"

struct loaded {
	struct gmm_graphs list;
	struct gmm *gmm;
	struct dependant dependant;
	VEC(struct gmm_graph *) graphs;
	VEC(char *) names;
};

struct blob {
	char *bytes;
	size_t size;
};

struct loader {
	struct gmm_graph_load_opts opts;
	bool only_one;
	struct loaded *loaded;
	struct gmm_checkpoint *file;
	json_t *manifest, *kernel_defs;
	/* These are filled at their first use. */
	struct gmm_kernel **kernels;
	struct blob *images; /* by the index of their entry */
};

static int find_blob(const struct loader *l, const char *name, const struct entry **out)
{
	*out = checkpoint_entry(l->file, name);
	if (!*out || (*out)->view || !entry_bytes(*out))
		return fail(-EBADMSG, "its \"%s\" is missing", name);
	return 0;
}

static int read_blob(const struct entry *entry, struct blob *blob)
{
	blob->size = entry_bytes(entry);
	blob->bytes = malloc(blob->size);
	return blob->bytes ? checkpoint_read(entry, 0, blob->bytes, blob->size, true) : no_memory();
}

static int read_json(const struct loader *l, const char *name, json_t **out)
{
	const struct entry *entry;
	struct blob text = {};
	int ret = find_blob(l, name, &entry) ?: read_blob(entry, &text);

	if (!ret)
		ret = json_parse(name, text.bytes, text.size, JSON_REJECT_DUPLICATES, out);
	free(text.bytes);
	return ret;
}

static int read_image(struct loader *l, size_t index, struct gmm_kernel_def *def)
{
	char name[BLOB_NAME_MAX];
	const struct entry *entry;
	struct blob *image;
	int ret;

	snprintf(name, sizeof(name), IMAGE_NAME, index);
	ret = find_blob(l, name, &entry);
	if (ret)
		return ret;
	image = &l->images[entry->index];
	ret = image->bytes ? 0 : read_blob(entry, image);
	def->image = image->bytes;
	def->image_size = image->size;
	return ret;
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
	return dtype ? decode_dtype(dtype, &param->dtype) : 0;
}

static int read_kernel(struct loader *l, json_t *json, struct gmm_kernel **out)
{
	json_int_t args_size, image = -1;
	struct gmm_kernel_def def = {};
	struct gmm_param *params;
	json_t *array;
	int host_call;
	int ret = unpack(json, "{s:s, s:I, s?I, s:b, s:o}", "name", &def.name, "args_size",
			 &args_size, "image", &image, "host_call", &host_call, "params", &array);

	if (ret)
		return fail_in(ret, "its kernel");
	def.flags = host_call ? GMM_KERNEL_HOST_CALL : 0;
	def.args_size = args_size;
	def.nr_params = json_array_size(array);
	def.params = params = new_array(def.nr_params, sizeof(*params));
	if (!params)
		return no_memory();
	for (size_t i = 0; i < def.nr_params && !ret; i++)
		ret = read_param(json_array_get(array, i), &params[i]);

	if (!ret && image >= 0)
		ret = read_image(l, image, &def);
	if (!ret)
		ret = kernel_import(l->loaded->gmm, &def, out);
	free(params);
	return ret;
}

static int find_kernel(void *loader, uint64_t index, struct gmm_kernel **out)
{
	struct loader *l = loader;
	int ret = 0;

	if (index >= json_array_size(l->kernel_defs))
		return fail(-EBADMSG, "there is no kernel %" PRId64, (int64_t)index);
	if (!l->kernels[index])
		ret = read_kernel(l, json_array_get(l->kernel_defs, index), &l->kernels[index]);
	*out = l->kernels[index];
	return ret;
}

static int read_graph(struct loader *l, size_t index, const char *name)
{
	struct loaded *loaded = l->loaded;
	char blob[BLOB_NAME_MAX];
	struct gmm_graph **graph;
	json_t *json = NULL;
	int ret = vec_push(&loaded->names, NULL) ?: vec_push(&loaded->graphs, NULL);

	if (ret)
		return ret;
	graph = &loaded->graphs.at[loaded->graphs.count - 1];
	loaded->names.at[loaded->names.count - 1] = strdup(name);
	snprintf(blob, sizeof(blob), GRAPH_NAME, index);
	ret = loaded->names.at[loaded->names.count - 1] ? read_json(l, blob, &json) : no_memory();
	if (!ret)
		ret = decode_graph(loaded->gmm, json, find_kernel, l, graph);
	json_decref(json);
	return ret ? ret : graph_finish(*graph, l->opts.area);
}

static int read_graphs(struct loader *l, const json_t *names)
{
	size_t count = json_array_size(names);

	if (!count)
		return fail(-EBADMSG, "its manifest names no graph");
	if (l->only_one && !l->opts.name && count > 1)
		return fail(-EINVAL, "it holds %zu graphs; name one, or call gmm_graphs_load()",
			    count);

	for (size_t i = 0; i < count; i++) {
		const char *name = json_string_value(json_array_get(names, i));
		int ret;

		if (!name)
			return fail(-EBADMSG, "graph %zu has no name", i);
		if (l->opts.name && strcmp(name, l->opts.name) != 0)
			continue;
		ret = read_graph(l, i, name);
		if (ret)
			return fail_in(ret, "graph \"%.200s\"", name);
		if (l->opts.name)
			return 0;
	}
	if (!l->opts.name)
		return 0;
	return fail(-ENOENT, "it has no graph \"%s\"; the first of its %zu is \"%.200s\"",
		    l->opts.name, count, json_string_value(json_array_get(names, 0)));
}

static int read_manifest(struct loader *l)
{
	const struct device *device = l->loaded->gmm->device;
	const char *arch, *model;
	json_t *names;
	int ret = unpack(l->manifest, "{s:{s:s, s:s}, s:o, s:o}", "device", "arch", &arch, "model",
			 &model, "kernels", &l->kernel_defs, "graphs", &names);

	if (ret)
		return fail_in(ret, "its manifest");
	if (strcmp(arch, device->arch) != 0 && !(l->opts.flags & GMM_GRAPH_ANY_DEVICE))
		return fail(
			-EXDEV,
			"it was captured on another device, %.40s (%.100s), and this is %s (%s); "
			"capture it again here, or load it with the flag GMM_GRAPH_ANY_DEVICE",
			arch, model, device->arch, device->model);

	l->kernels = new_array(json_array_size(l->kernel_defs), sizeof(struct gmm_kernel *));
	l->images = new_array(l->file->entries.count, sizeof(*l->images));
	return l->kernels && l->images ? read_graphs(l, names) : no_memory();
}

static int read_file(struct loader *l)
{
	const char *kind = checkpoint_value(l->file, KIND_KEY);

	if (!kind || strcmp(kind, KIND_GRAPH) != 0)
		return fail(-EBADMSG, "it holds tensors, not a graph; gmm_load() reads those");
	/* It holds code, so checksums that cannot be used are not passed over. */
	if (l->file->shards->flags & GMM_ENTRY_REWRITTEN)
		return fail(-EBADMSG, "its header is damaged, or another tool has rewritten it");
	return checkpoint_check_format(l->file)			 ?:
		       read_json(l, MANIFEST_NAME, &l->manifest) ?:
								   read_manifest(l);
}

static void release(struct loaded *loaded)
{
	for (size_t i = 0; i < loaded->graphs.count; i++)
		gmm_graph_destroy(loaded->graphs.at[i]);
	for (size_t i = 0; i < loaded->names.count; i++)
		free(loaded->names.at[i]);
	free(loaded->graphs.at);
	free(loaded->names.at);
	free(loaded);
}

static int load(struct loader *l, struct gmm *gmm, const char *path,
		const struct gmm_graph_load_opts *opts)
{
	int ret = path ? context_check(gmm) : fail(-EINVAL, "the path is NULL");

	if (!ret)
		ret = opts_read(&l->opts, opts);
	if (!ret)
		ret = check_flags(l->opts.flags, GMM_GRAPH_ANY_DEVICE) ?:
			      check_flags(l->opts.reserved, 0);
	if (!ret)
		ret = gmm_checkpoint_open(path, &l->file);
	if (ret)
		return ret;

	l->loaded = calloc(1, sizeof(*l->loaded));
	if (l->loaded)
		l->loaded->gmm = gmm;
	ret = l->loaded ? read_file(l) : no_memory();
	for (size_t i = 0; l->images && i < l->file->entries.count; i++)
		free(l->images[i].bytes);
	free(l->images);
	free(l->kernels);
	json_decref(l->manifest);
	gmm_checkpoint_close(l->file);
	if (ret && l->loaded)
		release(l->loaded);
	return ret ? fail_in(ret, "%s", path) : 0;
}

static void destroy_dependant(struct dependant *dependant)
{
	struct loaded *loaded = container_of(dependant, struct loaded, dependant);

	context_remove(loaded->gmm, dependant);
	release(loaded);
}

int gmm_graphs_load(struct gmm *gmm, const char *path, const struct gmm_graph_load_opts *opts,
		    struct gmm_graphs **out)
{
	struct loader l = {};
	struct loaded *loaded;
	int ret = out ? load(&l, gmm, path, opts) : fail_null();

	if (ret)
		return ret;
	loaded = l.loaded;
	for (size_t i = 0; i < loaded->graphs.count; i++)
		graph_own(loaded->graphs.at[i]);
	loaded->list = (struct gmm_graphs){ loaded->graphs.count, loaded->graphs.at,
					    (const char *const *)loaded->names.at };
	loaded->dependant.destroy = destroy_dependant;
	context_add(gmm, &loaded->dependant);
	*out = &loaded->list;
	return 0;
}

void gmm_graphs_unload(struct gmm_graphs *graphs)
{
	struct loaded *loaded = graphs ? container_of(graphs, struct loaded, list) : NULL;

	if (loaded && !context_inherited(loaded->gmm))
		destroy_dependant(&loaded->dependant);
}

int gmm_graph_load(struct gmm *gmm, const char *path, const struct gmm_graph_load_opts *opts,
		   struct gmm_graph **out)
{
	struct loader l = { .only_one = true };
	int ret = out ? load(&l, gmm, path, opts) : fail_null();

	if (ret)
		return ret;
	*out = l.loaded->graphs.at[--l.loaded->graphs.count];
	release(l.loaded);
	return 0;
}
